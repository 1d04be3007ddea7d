"""Damages valid samples, since random bytes get no further than a parser's first check.

FUZZ_ROUNDS=50 runs every test fifty times as long, and with fresh seeds.
"""

import json
import os
import random
import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies

_FACTOR = int(os.environ.get("FUZZ_ROUNDS", "1"))

ODD_TEXTS = ["", " ", "\0", "\n", "²", "٣", "\ud800", "\U0010ffff", "a" * 70_000, "9" * 5000, "-1", "1e999", "nan", "/"]
ODD_TEXTS += ["*", "[", "{0}%s", "~", "a/b/c", "a:b:c", ":", "0/lxd/", "(link)", "(unknown)", "http://[", "mem=1e999P"]
ODD_TEXTS += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-12:00", "31 Dec 9999 23:59:59-12:00", "1-/tcp"]
ODD_NUMBERS = [0, -1, 1, 2**31, 2**63, -(2**63), 2**70, 10**400, 0.5, 1e-320, 1e18, 1e308, -1e308]
ODD_NUMBERS += [float("inf"), float("-inf"), float("nan")]
ODD_SHAPES = [None, True, False, [], [None], [[]], [""], {}, {"": None}, {"": {}}]

_FRAGMENTS = [
    *(bytes([byte]) for byte in b"[]{}()\"'\\,:=!<>#&*|%.-+ \t\r\n\0\x1b\xff\xc0"),
    *(b"\\ud800", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"1e999", b"NaN", b"null", b"9" * 5000, b"%ff", b"%00"),
    *(b"&a ", b"*a", b"<<: ", b"? ", b"!!binary ", b"!!set ", b"!!omap ", b"!x ", b"\n---\n", b'"\\U00110000"'),
    *(b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff", b"\xd6\xff\0\0\0\0", b"\xd4\x01x"),
    *(piece * 2000 for piece in (b"[", b'{"a":', b"- ", b"\x91", b"a.", b" ", b",")),
]
_WORD = re.compile(rb"[\w./@-]+")


def fuzzed(rounds):
    """Runs a test that takes `chance`, a `random.Random`, so many times."""
    options = settings(
        max_examples=rounds * _FACTOR,
        derandomize=_FACTOR == 1,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a smaller seed is no simpler
        suppress_health_check=list(HealthCheck),
    )
    chances = given(chance=strategies.integers(0, 2**64).map(random.Random))
    return lambda test: pytest.mark.slow(options(chances(test)))


def damage_bytes(chance, data):
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.randint(0, len(data))
        end = start + chance.choice([0, 0, 1, 1, 4, 40])
        if chance.random() < 0.4 and (word := _WORD.search(data, start)):
            start, end = word.span()
        elsewhere = chance.randint(0, len(data))
        filling = [b"", chance.randbytes(1), data[elsewhere : elsewhere + 60], *chance.sample(_FRAGMENTS, 4)]
        data = data[:start] + chance.choice(filling) + (data[end:] if chance.random() < 0.95 else b"")
    return data


def damage_text(chance, text):
    return damage_bytes(chance, text.encode()).decode(errors="surrogateescape")


def damage_data(chance, data):
    """A copy of plain data in which a few values are odd, missing, doubled or taken from elsewhere in it."""
    data = _copy(data)
    # Each field is as likely as any other, however many records have it.
    fields = {}
    for path, parent, key in _places(data, ()):
        fields.setdefault(path, []).append((parent, key))
    places = [chance.choice(field) for field in fields.values()]
    for parent, key in chance.choices(places, k=chance.choice([1, 1, 2, 3])):
        if key not in (parent if isinstance(parent, dict) else range(len(parent))):
            continue
        old, move = parent[key], chance.random()
        if move < 0.1:
            del parent[key]
        elif move < 0.2 and isinstance(parent, list):
            parent.insert(chance.randint(0, len(parent)), _copy(old))
        elif move < 0.2:
            parent[chance.choice(ODD_TEXTS)] = parent.pop(key)
        elif move < 0.35:
            alike = [value for _, holder, at in _places(data, ()) if type(value := holder[at]) is type(old)]
            parent[key] = _copy(chance.choice(alike or [old]))
        else:
            parent[key] = _odd(chance, old)
    return data


def _odd(chance, old):
    if chance.random() < 0.6:
        if isinstance(old, bool):
            return not old
        if isinstance(old, bytes):
            return damage_bytes(chance, old)
        if isinstance(old, str):
            return chance.choice(ODD_TEXTS)
        if isinstance(old, int | float):
            return chance.choice(ODD_NUMBERS)
    if chance.random() < 0.1:
        return nested(chance.choice([70, 200]))
    return _copy(chance.choice(chance.choice([ODD_TEXTS, ODD_NUMBERS, ODD_SHAPES])))


def nested(depth):
    value = []
    for level in range(depth):
        value = [value] if level % 2 else {"a": value}
    return value


def _copy(value):
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def _places(value, path):
    is_record = isinstance(value, list) and not all(isinstance(item, dict | list) for item in value)
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        item = value[key]
        step = key if is_record or isinstance(value, dict) else isinstance(item, dict) and str(item.get("type"))
        yield (*path, step), value, key
        if len(path) < 12:
            yield from _places(item, (*path, step))


def damage_json(chance, data, *, lines=False):
    """Mostly a well-formed document of the wrong content, and otherwise a malformed one."""
    whole = chance.random() < 0.7
    data = damage_data(chance, data) if whole else data
    text = "".join(f"{json.dumps(item)}\n" for item in (data if lines else [data])).encode()
    return text if whole else damage_bytes(chance, text)
