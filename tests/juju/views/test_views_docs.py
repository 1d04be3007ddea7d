from cachewatch import juju
from cachewatch.testing import FakeJuju
from tests.support.docs import define, examples


async def test_the_first_example_runs(tmp_path, monkeypatch, capsys):
    example = define(examples("juju-views.md")[0])
    async with FakeJuju() as fake:
        fake.add_model("shop").add_application("web", units=2, config={"port": 80})
        monkeypatch.setenv("JUJU_DATA", str(fake.write_client_files(tmp_path)))
        await example["main"]()
    assert {"shop green", "['web/0', 'web/1'] active", "{'port': 80}"} <= set(capsys.readouterr().out.splitlines())


def test_every_public_member_is_documented():
    for cls in (juju.ControllerView, juju.ModelView, juju.Watcher):
        assert [name for name, member in vars(cls).items() if not name.startswith("_") and not member.__doc__] == []
