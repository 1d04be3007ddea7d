import subprocess
import sys

import pytest

from cachewatch.base import decode_text, load_yaml, open_text, text_decoder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_gives_the_same_text_whole_by_lines_and_byte_by_byte(tmp_path, encoding):
    data = "café\r\n😀\rend\n".encode(encoding)
    (tmp_path / "file").write_bytes(data)
    decoder = text_decoder(data)
    with open_text(tmp_path / "file") as file:
        texts = {decode_text(data), "".join(file), "".join(decoder.decode(bytes([byte])) for byte in data)}
    assert texts == {"café\n😀\nend\n"}


def test_without_strict_scalars_stay_text_and_the_last_of_a_name_counts():
    text = "a: 0\na: 1.10\nb: [true, !!int 0123, ~, 'null']\n'<<': x"
    assert load_yaml(text) == {"a": "1.10", "b": ["true", "0123", None, "null"], "<<": "x"}


@pytest.mark.parametrize("strict", [False, True])
def test_a_name_of_its_own_wins_over_a_merged_one(strict):
    text = "one: &one {a: x, b: x}\ntwo: &two {b: y, c: y}\nmine: {<<: [*one, *two], a: z}"
    assert load_yaml(text, strict=strict)["mine"] == {"a": "z", "b": "x", "c": "y"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_broken_wide_character_spoils_only_itself(encoding):
    data = "\ufeffab\ud800cd".encode(encoding, "surrogatepass")
    assert text_decoder(data, "surrogateescape").decode(data) == "ab\ufffdcd"


def test_text_after_the_merge_name_is_an_ordinary_value_unless_strict():
    assert load_yaml("<<: x") == {"<<": "x"}
    with pytest.raises(ValueError, match="a mapping to merge"):
        load_yaml("<<: x", strict=True)


def test_a_second_document_is_refused_or_left_unread():
    assert load_yaml("a: b\n---\n[", first_only=True) == {"a": "b"}
    with pytest.raises(ValueError, match="line 11: a second document"):
        load_yaml("a: b\n---\nc: d", first_line=10)


def test_curly_quotes_are_named_and_the_line_is_not_quoted():
    with pytest.raises(ValueError, match="curly quotes") as raised:
        load_yaml("password: \u201cs3cret: x\u201d")
    assert "s3cret" not in str(raised.value)


def test_the_yaml_library_is_not_loaded_until_it_is_used():
    program = "import sys, cachewatch.juju, cachewatch.control; from cachewatch.kubernetes import Source\n"
    subprocess.run([sys.executable, "-c", program + "assert 'yaml' not in sys.modules"], check=True)
