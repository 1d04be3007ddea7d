"""Text on its way in, from files and pipes, and on its way out, to a terminal or a log.

Bytes become text only here. The encoding is the standard library's choice, as for JSON: UTF-8, UTF-16 or UTF-32.
"""

import codecs
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from ._errors import ConfigError

_TOKEN = re.compile(r"[!-~]+")
_SLIPS = {
    "^```": "remove the ``` lines of the Markdown fence",
    "[\u2018\u2019\u201c\u201d]": "replace curly quotes with straight ones",
}


def text_decoder(start: bytes, errors: str = "strict") -> io.IncrementalNewlineDecoder:
    """Decodes the pieces of a file that begins with `start`. Every line ending becomes a line feed."""
    encoding = json.detect_encoding(start)
    if errors == "surrogateescape" and not encoding.startswith("utf-8"):
        errors = "replace"  # only bytes above 127 can be escaped, and a broken UTF-16 character has others
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)


def open_text(path: Path) -> TextIO:
    """As `text_decoder`, for reading by lines. A stray byte spoils only its own character."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")


def decode_text(data: bytes) -> str:
    """Decode a whole file. Raises `ValueError` naming the bad line."""
    try:
        return text_decoder(data).decode(data, final=True)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None


def syntax_hint(text: str, line: int, slips: Mapping[str, str]) -> str:
    """Name the usual slip behind a syntax error, of which parsers often complain a line late or early.

    Lines count from 1. `slips` has the hints of one format, by pattern.
    """
    near = "\n".join(text.split("\n")[max(line - 2, 0) : line + 1])
    hints = [hint for pattern, hint in {**_SLIPS, **slips}.items() if re.search(pattern, near, re.MULTILINE)]
    if re.search("[\u00a0\u200b]", near if hints else text):
        hints.append("look for an invisible or no-break space")
    return "".join(f"; {hint}" for hint in hints)


def read_small_file(path: Path, setting: str, *, mebibytes: int = 1, what: str = "") -> str:
    """The text of a file, however it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read((mebibytes << 20) + 1)
        if len(data) > mebibytes << 20:
            raise ValueError(f"it is larger than {mebibytes} MiB")
        return decode_text(data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(setting, f"cannot read {what or path}: {reason}") from None


def read_tokens(path: Path, setting: str = "token_file") -> list[str]:
    """The tokens in a file: one per line, apart from blank lines and comments."""
    tokens = []
    for number, line in enumerate(map(str.strip, read_small_file(path, setting).split("\n")), 1):
        if line and not line.startswith("#"):
            if not _TOKEN.fullmatch(line):
                raise ConfigError(setting, f"{path}: line {number}: expected one token, in ASCII and without spaces")
            tokens.append(line)
    if not tokens:
        raise ConfigError(setting, f"{path} holds no token")
    return tokens


def printable(text: str) -> str:
    """Spell out control characters, so that the text stays on one line and cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
