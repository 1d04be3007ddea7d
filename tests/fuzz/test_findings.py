"""Input that once escaped as a foreign error, or took time or memory without bound."""

import json
import math
import os

import pytest
import trio

from cachewatch import BadQuery, ConfigError, juju, kubernetes, open_cache
from cachewatch._replicas import RecordingSource
from cachewatch.base import load_yaml, parse_duration
from cachewatch.cache.fields._clauses import parse_where
from cachewatch.cache.queries._query import parse_labels
from cachewatch.control.collections._sources import ReadFailed, parse_document
from cachewatch.daemon._config import load_config
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.api._access import ControllerAccess, read_controller
from cachewatch.juju.api._socket import ArraySplitter
from cachewatch.juju.files._formats import DeltaText
from cachewatch.replication import is_recording
from cachewatch.replication._frames import STREAM_FRAMES, FormatError, FrameTypes
from tests.fuzz.samples import DELTAS, STATUS
from tests.fuzz.serving import check_serving, open_filled, open_routes, record, run
from tests.support.juju.cache import feeds, unit_delta
from tests.support.waiting import until

CLUSTER = "current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\nclusters: [{name: c, cluster: %s}]\n"


def bomb(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {form % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 20))


def test_arguments_of_the_wrong_type_are_our_own_errors():
    with pytest.raises(BadQuery, match="expected path=value"):
        parse_where(1.5)
    with pytest.raises(BadQuery, match="text"):
        parse_labels({"tier": 2})  # it would never match
    for seconds in (1e308, math.nan):
        with pytest.raises(ConfigError, match="expected a duration"):
            parse_duration(seconds, "timeout")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (bomb("[%s]"), "with its aliases written out"),
        (bomb("{<<: [%s]}"), "with its aliases written out"),
        ("a:\n  " + "- " * 100_000, "nested more than 64"),
        (CLUSTER % "{server: 'https://a]b'}", "server: expected a URL"),
    ],
    ids=["aliases", "merges", "nesting", "bracket"],
)
def test_a_hostile_kubeconfig_is_refused(tmp_path, text, problem):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        kubernetes.Source("cluster", resources=["pods"], kubeconfig=path)


def test_a_kubeconfig_may_use_aliases(tmp_path):
    (path := tmp_path / "config").write_text("usual: &usual {server: 'https://127.0.0.1:1'}\n" + CLUSTER % "*usual")
    assert "127.0.0.1:1" in kubernetes.Source("cluster", resources=["pods"], kubeconfig=path).identity()


def test_a_huge_file_of_credentials_is_not_read_whole(tmp_path):
    (path := tmp_path / "controllers.yaml").touch()
    os.truncate(path, 17 << 20)
    with pytest.raises(ConfigError, match="larger than 16 MiB"):
        read_controller("prod", tmp_path)
    with pytest.raises(ConfigError, match="larger than 16 MiB"):
        kubernetes.Source("cluster", resources=["pods"], kubeconfig=path)


def test_blank_lines_are_no_part_of_a_password(tmp_path):
    (path := tmp_path / "password").write_text("\ns3cret \n   \n")
    source = juju.Source("prod", endpoints=["127.0.0.1:1"], user="admin", password_file=path)
    [access] = [value for value in vars(source).values() if isinstance(value, ControllerAccess)]
    assert access.password() == "s3cret "


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a." * 5000 + "a = 1", "nested too deeply"),
        ("[" + "'a' . " * 5000 + "a]", "nested too deeply"),
        ("a" + "=1" * 500_000 + "'", "not valid TOML"),
        ("```toml\n", "Markdown fence"),
        ("capacity = { slots = -1 }", "capacity.slots: expected a number"),
        (f'state_dir = "{"a" * 300}"', "state_dir: cannot read"),
        (f'sources.a = {{ type = "file", path = "{"a" * 300}" }}', "sources.a.path: cannot read"),
    ],
    ids=["key", "header", "line", "fence", "capacity", "state_dir", "path"],
)
def test_a_hostile_config_is_refused_by_name(tmp_path, text, problem):
    (path := tmp_path / "cachewatch.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"cachewatch.toml: .*{problem}"):
        load_config(path)


@pytest.mark.parametrize(
    ("text", "problem"),
    [("? " * 60 + "'\\'", "expected a name"), ("a:\n\tb: 1", "not tabs"), ("a:\u00a01\nb: 2", "no-break space")],
)
def test_what_is_wrong_with_jujus_yaml_is_named(text, problem):
    with pytest.raises(ValueError, match=problem):
        load_yaml(text)


@pytest.mark.parametrize(
    ("value", "problem"), [("1e999", "too large"), ("9" * 5000, "too large"), (r'"\ud800"', "surrogate")], ids=range(3)
)
def test_a_record_that_could_not_be_stored_is_refused(value, problem):
    with pytest.raises(ReadFailed, match=problem):
        parse_document(f'{{"a": {value}}}'.encode(), "shop.json", is_json=True)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_log_of_many_short_replies_is_scanned_a_few_times_and_not_once_for_each(monkeypatch, indent):
    def counting(self, data, *, last=False):
        fed.append(len(data))
        return feed(self, data, last=last)

    fed, feed = [], ArraySplitter.feed
    monkeypatch.setattr(ArraySplitter, "feed", counting)
    text = (json.dumps({"deltas": [unit_delta("web/0")]}, indent=indent).encode() + b"\n") * 500
    reader = DeltaText()
    found = reader.feed(text) + reader.pause(final=True)
    assert [json.loads(bytes(each.item)) for each in found] == [unit_delta("web/0")] * 500
    assert found[-1].line == text.count(b"\n") * 499 // 500 + 1
    assert sum(fed) < 5 * len(text)


async def test_nan_does_not_get_in_from_juju_where_it_would_differ_from_itself(tmp_path):
    (path := tmp_path / "deltas").write_text(json.dumps(DELTAS).replace('"ratio": 0.5', '"ratio": NaN'))
    async with open_cache(juju.FileSource(path)) as cache:
        await cache.ready()
        assert [name.split()[:2] for name in feeds(cache)["file"].undecodable] == [["application", "web"]]


@pytest.mark.parametrize("field", ["last_contact", "stale_for", "restarts"])
@pytest.mark.parametrize("number", [math.nan, 1e308, 10**400], ids=range(3))
def test_a_feed_frame_with_an_impossible_number_is_refused(field, number):
    frame = {"type": "feed", "source": "a", "feed": "b", "state": "live"}
    frame |= {"readable": True, "confirmed": True, "required": True}
    assert FrameTypes(STREAM_FRAMES).check(frame | {field: 1})
    with pytest.raises(FormatError, match=field):
        FrameTypes(STREAM_FRAMES).check(frame | {field: number})


@pytest.mark.parametrize("wrong", [None, 7, ("a",)])
async def test_a_packed_entity_with_a_field_of_the_wrong_type_is_undecodable(wrong):
    [kind] = [kind for kind in make_kinds() if kind.name == "unit"]
    async with open_filled() as (cache, _, _):
        packed = kind.pack(cache.get(juju.Unit, "web/0"))
    with pytest.raises(TypeError, match="expected str"):
        kind.unpack([wrong if field == "web/0" else field for field in packed])


def test_plain_values_under_the_name_of_a_juju_kind_break_no_report(tmp_path):
    async def play():
        async with open_cache(RecordingSource(path)) as cache:
            await trio.sleep(0.5)
            assert cache.list("relation")
            await check_serving(cache)

    frames = [json.loads(line) for line in run(record, "/v1/watch", b"").splitlines()]
    next(frame for frame in frames if frame.get("kind") == "relation")["origin"] = "other"
    (path := tmp_path / "recording").write_text("".join(f"{json.dumps(frame)}\n" for frame in frames))
    run(play)


def test_the_report_of_a_replica_that_lacks_a_kind_is_refused_and_not_cut_short(tmp_path):
    async def play():
        async with open_cache(RecordingSource(path)) as cache, open_routes(cache) as get:
            await cache.ready()
            assert await get("/v1/entities/unit")
            assert await get("/v1/report") is None

    (path := tmp_path / "recording").write_bytes(run(record, "/v1/watch?kind=model,application,unit", b""))
    run(play)


@pytest.mark.parametrize(
    "text", ['{"type": "hello", "version": "1"}\n{"type": "snapshot"}\n', json.dumps([{"type": "hello"}], indent=2)]
)
async def test_a_recording_that_is_damaged_or_reformatted_is_refused_as_one(tmp_path, text):
    (path := tmp_path / "recording").write_text(text)
    assert is_recording(path)
    async with open_cache(RecordingSource(path)) as cache:
        error = await until(lambda: feeds(cache)["(link)"].error)
        assert "(these lines are not one frame each: 1" in error


def test_a_file_whose_name_is_not_utf_8_breaks_no_route(tmp_path):
    async def ask():
        async with open_cache(juju.FileSource(tmp_path)) as cache, open_routes(cache) as get:
            await cache.ready()
            await check_serving(cache)
            first = json.loads(await get("/v1/entities/unit?limit=1"))
            second = json.loads(await get(f"/v1/entities/unit?continue={first['continue']}"))
            return [(item["scope"], item["name"]) for item in first["items"] + second["items"]]

    (tmp_path / os.fsdecode(b"caf\xe9.json")).write_text(json.dumps(STATUS))
    assert run(ask) == [("caf?.json", "log/0"), ("caf?.json", "web/0")]
