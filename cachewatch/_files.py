"""Chooses the source for a saved file, a directory or a pipe by what it holds: Juju's data or Kubernetes objects."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cachewatch.base import text_decoder
from cachewatch.cache import Kind
from cachewatch.juju import Joiner, make_kinds
from cachewatch.juju.files import FileSource, PipeFeed
from cachewatch.pipeline import Feed, Input, Sink, Source, attempt_of

from ._replicas import juju_kind, kubernetes_kind

_SNIFF_SIZE = 64 * 1024
_DOCUMENTS = (".json", ".yaml", ".yml")
_KUBERNETES = re.compile(
    r'(?:\A\s*|^)(?:\[\s*)?\{\s*"(?:apiVersion|kind|items|metadata)"|^(?:- )?"?(?:apiVersion|kind)"?: ', re.MULTILINE
)


def file_source(path: Path | str, name: str, **options: Any) -> Source:
    """Raises `ConfigError`."""
    if not isinstance(path, Path) or not (path.is_file() or path.is_dir()):
        return _PipeSource(path, name, **options)
    # Juju's files are never in subdirectories, so those that lie there count only if they are alone.
    files = _files(path)
    if any(map(_holds_kubernetes, [file for file in files if path in (file, file.parent)] or files)):
        from cachewatch import kubernetes  # here and below, so that Juju's files never load it

        return kubernetes.FileSource(path, _files, name=name, **options)
    return FileSource(path, name=name, **options)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in _DOCUMENTS and file.is_file())
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def _holds_kubernetes(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _is_kubernetes(file.read(_SNIFF_SIZE))
    except OSError:  # the source will say why
        return False


def _is_kubernetes(start: bytes) -> bool:
    return _KUBERNETES.search(text_decoder(start, "replace").decode(start)) is not None


class _PipeSource(FileSource):
    """A pipe can be read only once, so its kinds are known only when it has begun."""

    def __init__(self, path: Path | str, name: str, *, follow: bool = False, **options: Any) -> None:
        super().__init__(path, name=name, follow=follow, **options)
        self._pipe = (path if isinstance(path, Path) else None, follow)
        self.kinds = ()

    def feeds(self) -> Sequence[Feed]:
        return [_PipeFeed(*self._pipe)]

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any] | None:
        return kubernetes_kind(name, details) if origin == "kubernetes" else juju_kind(name, details)


class _PipeFeed(PipeFeed):
    async def read(self, sink: Sink, source: Input) -> None:
        if _is_kubernetes(await source.peek(_SNIFF_SIZE, self.patience or math.inf)):
            from cachewatch import kubernetes

            await kubernetes.read_pipe(sink, source)
        else:
            await attempt_of(sink).sighted([], make_kinds(Joiner()))
            await super().read(sink, source)
