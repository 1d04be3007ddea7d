import pytest

from cachewatch.testing import FakeJuju


@pytest.fixture
async def fake():
    async with FakeJuju(nodes=2) as fake:
        yield fake


@pytest.fixture
def shop(fake):
    model = fake.add_model("shop")
    model.add_application("mysql", units=2, channel="8.0/stable")
    return model
