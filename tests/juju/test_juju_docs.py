import inspect
import re

import attrs

from cachewatch import juju
from cachewatch.testing import FakeJuju
from tests.support.docs import define, examples
from tests.support.juju.cache import model_delta, synced


async def test_the_examples_run(tmp_path, monkeypatch):
    names = define("\n".join(examples("juju.md")))
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    async with FakeJuju(name="prod") as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=2)
        model.set_status("web/1", "blocked")
        fake.write_client_files(tmp_path)
        assert [unit.name for unit in await names["blocked_units"]()] == ["web/1"]
    assert await names["embed"]([model_delta()]) == "production"


async def test_every_field_that_a_mode_leaves_none_is_documented():
    async with FakeJuju() as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=1)
        model.add_relation("web:peers")
        for mode, other in (("watch", "status"), ("poll", "deltas")):
            async with synced(fake, mode=mode) as cache:
                for cls in (juju.Model, juju.Application, juju.Unit, juju.Machine, juju.Relation):
                    told = re.sub(
                        rf"(?s)- From ({other}|the `juju` command).*?(?=\n- |\n\n)", "", inspect.cleandoc(cls.__doc__)
                    )
                    value = cache.list(cls, scope="shop")[0]
                    unknown = [field.name for field in attrs.fields(cls) if getattr(value, field.name) is None]
                    assert [name for name in unknown if not re.search(rf"\b{name}[`:]", told)] == []
