import json
import os

import pytest
from hypothesis import given, settings, strategies as st

from cachewatch.control import DirectoryRecords, ReadFailed
from cachewatch.control.collections._sources import MAX_SIZE, parse_document

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "outside.yaml").write_text("private: true")
    return tmp_path / "records"


async def failure(root, path="shop"):
    with pytest.raises(ReadFailed) as raised:
        await DirectoryRecords(root).read(path)
    return f"{raised.value.reason}: {raised.value}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("shop.json", '{\r\n\t"title": "Café",\r\n\t"n": 2\r\n}\r\n'),
        ("shop.yaml", "# ours\r\n---\r\ntitle: Café\r\nn: 2\r\n---\r\n"),
        ("shop.yml", "title: 'Café'\nn: 2"),
    ],
)
async def test_files_are_read_as_people_save_them(root, name, text, encoding):
    (root / name).write_bytes(text.encode(encoding))
    assert (await DirectoryRecords(root).read("shop")).data == {"title": "Café", "n": 2}


def test_yaml_gives_what_json_can_hold_and_springs_no_surprises():
    text = "country: no\nzip: 01234\nat: 12:30\nday: 2030-01-01\n404: [true, ~, 1.5, -3, '7', !!str 8, 1e5, .inf]"
    expected = {"country": "no", "zip": "01234", "at": "12:30", "day": "2030-01-01"}
    expected["404"] = [True, None, 1.5, -3, "7", "8", "1e5", ".inf"]
    assert parse_document(text.encode(), "x", is_json=False) == expected


def test_anchors_and_merges_work():
    text = b"base: &base {a: 1, b: 2}\nmine: {b: 3, <<: *base}"
    assert parse_document(text, "x", is_json=False)["mine"] == {"a": 1, "b": 3}


BAD_FILES = [
    ("shop.yaml", BOMB, "with its aliases written out, it is larger than 512 KiB"),
    ("shop.yaml", DEEP_ALIASES, "nested more than 32"),
    ("shop.yaml", "a: &a [*a]", "line 1: an alias must come after"),
    ("shop.yaml", "a: " + "[" * 100_000, "nest"),
    ("shop.json", "[" * 100_000, "nested more than 32"),
    ("shop.json", '{"a":' * 40 + "1" + "}" * 40, "nested more than 32"),
    ("shop.yaml", "a: " + "x" * MAX_SIZE, "larger than 512 KiB"),
    ("shop.yaml", "a: !!python/name:len ''", "tags"),
    ("shop.yaml", "a: 1\nb: 2\na: 3", "line 3: the name 'a' is given twice"),
    ("shop.json", '{"a": 1, "a": 2}', "given twice"),
    ("shop.yaml", "a: 1\n---\nb: 2", "line 2: a second document"),
    ("shop.yaml", "a: {{ name }}", "needs quotes"),
    ("shop.yaml", "a:\n\tb: 1", "line 2: not valid YAML"),
    ("shop.json", '{\n"a": 1,\n"b"', "line 3"),
    ("shop.json", '{"a": NaN}', "NaN"),
    ("shop.yaml", "a:\n\tb: 1", "spaces, not tabs"),
    ("shop.yaml", "a:\u00a01\nb: 2", "no-break space"),
    ("shop.yaml", "```yaml\na: 1\n```", "remove the ```"),
    ("shop.json", '{\n"a": 1,\n}', "remove the comma"),
    ("shop.json", "// ours\n{}", "no comments"),
    ("shop.json", "", "it is empty"),
    ("shop.yaml", "- a", "expected a mapping"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
async def test_a_bad_file_is_refused_with_its_name_and_the_cause(root, name, text, message):
    (root / name).write_text(text)
    found = await failure(root)
    assert found.startswith(f"invalid: {name}: ") and message in found


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"[]{}:,-?|>#'\"\n\t \0é1", "&a ", "*a", "<<: ", "k: ", "---\n", "!"])), st.booleans())
def test_any_text_gives_json_data_or_our_own_error(pieces, is_json):
    try:
        data = parse_document("".join(pieces).encode(), "x", is_json=is_json)
    except ReadFailed as error:
        assert error.reason == "invalid"
    else:
        assert json.loads(json.dumps(data)) == data


async def test_the_version_follows_the_content_and_not_the_files_time(root):
    source, file = DirectoryRecords(root), root / "shop.yaml"
    file.write_text("n: 1")
    first, times = await source.read("shop"), file.stat()
    file.touch()
    assert await source.read("shop", first) is first
    file.write_text("n: 2")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    second = await source.read("shop", first)
    assert second.data == {"n": 2} and second.version != first.version


@pytest.mark.parametrize("path", ["shop", "no/such", "k" * 512])
async def test_a_missing_file_is_none(root, path):
    assert await DirectoryRecords(root).read(path) is None


@pytest.mark.parametrize("path", ["../outside", "a/../../outside", "{parent}/outside", "..", "", "a\\b", "a\0", "a\n"])
async def test_a_path_cannot_leave_the_directory(root, path):
    assert (await failure(root, path.format(parent=root.parent))).startswith("invalid: expected a path")


async def test_links_may_not_lead_out(root):
    (root / "shop.yaml").symlink_to("../outside.yaml")
    (root / "up").symlink_to("..")
    assert await failure(root) == "invalid: shop.yaml: a link leads out of the directory"
    assert "leads out" in await failure(root, "up/outside")


async def test_a_mounted_config_map_can_be_read(root):
    (root / "..2030").mkdir()
    (root / "..2030" / "shop.yaml").write_text("n: 1")
    (root / "..data").symlink_to("..2030")
    (root / "shop.yaml").symlink_to("..data/shop.yaml")
    (link := root.parent / "current").symlink_to(root)
    assert (await DirectoryRecords(link).read("shop")).data == {"n": 1}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
async def test_only_regular_files_are_read(root, make):
    make(root / "shop.json")
    assert await failure(root) == "invalid: shop.json: it is not a regular file"


async def test_two_files_for_one_key_are_not_guessed_between(root):
    (root / "shop.json").write_text("{}")
    (root / "shop.yml").write_text("{}")
    assert await failure(root) == "invalid: expected one file, found shop.json and shop.yml"


async def test_a_directory_has_no_identity_until_it_exists_and_is_gone_afterwards(tmp_path):
    source = DirectoryRecords(path := tmp_path / "late")
    assert await source.identity() is None
    path.mkdir()
    assert await source.identity() == path.resolve().as_uri()
    path.rmdir()
    for call in (source.identity, lambda: source.read("self")):
        with pytest.raises(ReadFailed) as raised:
            await call()
        assert raised.value.reason == "gone"
