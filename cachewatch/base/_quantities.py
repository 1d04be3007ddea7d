"""Amounts as Kubernetes writes them, such as "500m", "1Gi" and "129e6"."""

import math
import re
from fractions import Fraction

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))(?:([KMGTPE]i)|[eE]([+-]?\d{1,2})|([numkMGTPE]?))", re.ASCII
)


def read_quantity(text: str) -> Fraction | None:
    """None if the text is no quantity."""
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    number, binary, exponent, suffix = match.groups()
    scale = 1024 ** _BINARY.index(binary) if binary else Fraction(10) ** int(exponent or _DECIMAL[suffix])
    return Fraction(number) * Fraction(scale)


def canonical_quantity(text: str) -> str:
    """As the server writes it back: 0.5 as "500m", and "1024Mi" as "1Gi"."""
    amount, binary, exponent = read_quantity(text), text.endswith("i"), re.search(r"[eE][-+\d]", text)
    if not amount:
        return "0"
    if binary and amount.denominator == 1 and abs(amount) >= 1024:
        power = max(each for each in range(len(_BINARY)) if amount % 1024**each == 0)
        return f"{amount // 1024**power}{_BINARY[power]}"
    nanos = math.ceil(amount * 10**9)
    suffix, power = [each for each in _DECIMAL.items() if nanos % 10 ** (each[1] + 9) == 0][-1]
    return f"{nanos // 10 ** (power + 9)}{f'e{power}' if exponent and power else suffix}"
