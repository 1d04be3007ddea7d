"""Text on its way in, and the small files that settings name."""

import codecs
import re
from pathlib import Path

from ._errors import ConfigError

# The UTF-32 marks come first, since one of them starts like a UTF-16 mark.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(start: bytes) -> str:
    """Name the codec of a file from its first four bytes. The codec drops a byte order mark."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of its first character.
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def decode_text(data: bytes) -> str:
    """Decode a whole file, with every line ending as a line feed. Raises `ValueError` naming the bad line."""
    encoding = detect_encoding(data[:4])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def yaml_hint(text: str, line: int) -> str:
    """Name the usual slip behind a syntax error, of which parsers often complain a line late. Lines count from 1."""
    near = text.split("\n")[max(line - 2, 0) : line]
    if any(each.startswith("```") for each in near):
        return "; remove the ``` lines of the Markdown fence"
    if any(each.lstrip(" ").startswith("\t") for each in near):
        return "; indent with spaces, not tabs"
    return "; look for an invisible or no-break space" if "\u00a0" in text or "\u200b" in text else ""


_TOKEN = re.compile(r"[!-~]+")


def read_small_file(path: Path, setting: str, *, mebibytes: int = 1) -> str:
    """The text of a file, however it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read((mebibytes << 20) + 1)
        if len(data) > mebibytes << 20:
            raise ValueError(f"it is larger than {mebibytes} MiB")
        return decode_text(data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(setting, f"cannot read {path}: {reason}") from None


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
