from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypedDict, Unpack

import pytest

import cachewatch
from cachewatch import ConfigError, juju
from cachewatch._open import CacheOptions
from cachewatch.base import Count, Delay, Duration, PathLike, Rule, Secret, Size, Texts, checked, declared
from cachewatch.pipeline import Source, SourceOptions
from cachewatch.server._settings import Settings


def limits(name: str, most: Count = 1):
    pass


class More(TypedDict, total=False):
    size: Size


@checked
def connect(
    hosts: Texts,
    *,
    mode: Literal["auto", "watch", "poll"] = "auto",
    every: Duration = 1,
    for_: Delay = 0,
    password: Secret | None = None,
    path: PathLike | None = None,
    queues: Mapping[str, Annotated[Mapping[str, Any], Rule(keys=limits)]] | None = None,
    **more: Unpack[More],
):
    return hosts, every, for_, queues, more


def test_good_arguments_arrive_as_given_and_an_iterator_is_not_used_up():
    queues = {"a": {"name": "b"}}
    given = connect(iter(["a"]), every="1m", for_="0s", queues=queues, size="1MiB", path=None)
    assert given == (("a",), "1m", "0s", queues, {"size": "1MiB"})


@pytest.mark.parametrize(
    ("options", "setting", "problem"),
    [
        ({"hosts": "a"}, "hosts", 'expected a list of one or more strings, got "a"'),
        ({"hosts": []}, "hosts", "got an empty list"),
        ({"hosts": ["a", ""]}, "hosts", "not empty"),
        ({"mode": "pol"}, "mode", 'expected one of auto, watch, poll, got "pol"; did you mean "poll"?'),
        ({"mode": None}, "mode", "got None"),
        ({"every": 0}, "every", "more than zero"),
        ({"for_": -1}, "for", "zero or more"),
        ({"password": b"s3cret"}, "password", "expected a string"),
        ({"password": "s3cret\0"}, "password", "expected a string"),
        ({"path": 1}, "path", "expected a path"),
        ({"size": "big"}, "size", "a number of bytes"),
        ({"queues": {"a b": {}}}, 'queues."a b"', 'the key "name" is missing'),
        ({"queues": {"a": {"nmae": "s3cret"}}}, "queues.a.nmae", 'did you mean "name"?'),
        ({"queues": {"a": {"name": "b", "most": 0}}}, "queues.a.most", "expected 1 or more, got 0"),
        ({"queues": {"a": {"name": "b", "most": True}}}, "queues.a.most", "expected a whole number, got true"),
        ({"queues": ["s3cret"]}, "queues", "expected a table, got a list"),
    ],
)
def test_a_bad_argument_is_named_and_no_secret_is_shown(options, setting, problem):
    with pytest.raises(ConfigError) as caught:
        connect(**{"hosts": ["a"], **options})
    assert caught.value.setting == setting
    assert problem in caught.value.problem
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("hosts", [{"a"}, {"a": 1}, {"a": 1}.keys()])
def test_any_iterable_serves_as_a_list(hosts):
    assert connect(hosts)[0] == ("a",)


def test_an_unknown_keyword_is_a_type_error_that_suggests_the_nearest():
    with pytest.raises(TypeError, match='did you mean "size"'):
        connect(["a"], sise=1)


@pytest.mark.parametrize(("keywords", "taker"), [(SourceOptions, Source), (CacheOptions, cachewatch.open_cache)])
def test_keywords_that_are_passed_on_are_those_of_their_taker(keywords, taker):
    assert keywords.__annotations__.keys() == declared(taker).keys() - {"name"}


def test_a_subclass_of_float_is_a_number_and_a_mapping_serves_where_a_text_or_a_list_does():
    class Float64(float):
        pass

    @checked
    def take(share: float, hosts: str | Iterable[str]):
        return share, hosts

    assert take(Float64(0.5), {"a": 1}) == (0.5, ("a",))


@pytest.mark.parametrize("given", [0, 1, None, "", "1", "True"])
def test_a_servers_flag_goes_by_its_truth(given):
    assert Settings(allow_anonymous=given).allow_anonymous is bool(given)


@pytest.mark.parametrize("given", ["false", "0", "no"])
def test_a_text_that_says_no_does_not_open_the_server(given):
    with pytest.raises(ConfigError, match="true or false"):
        Settings(allow_anonymous=given)


async def test_an_empty_state_dir_is_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with cachewatch.open_cache(juju.PushSource("a"), state_dir=""):
        pass
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize("binary", [None, ""])
def test_a_source_that_uses_the_api_needs_no_juju_binary(binary):
    source = juju.Source("a", endpoints=["127.0.0.1:1"], user="admin", password="x", juju_binary=binary)
    assert source.identity().startswith("juju api")
