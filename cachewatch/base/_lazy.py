"""Exports that load on first use, so that a program pays only for what it asks for."""

from collections.abc import Callable, Sequence
from importlib import import_module


def load_on_use(package: str, **modules: Sequence[str]) -> Callable[[str], object]:
    """A package's `__getattr__`, given the names that each of its modules exports."""

    def get(name: str) -> object:
        for module, names in modules.items():
            if name in names:
                return getattr(import_module(f".{module}", package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
