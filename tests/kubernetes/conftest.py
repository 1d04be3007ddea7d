import pytest

from cachewatch import NeedsAttention
from tests.support.kubernetes.scripted import open_scripted_api


@pytest.fixture
async def api(tmp_path):
    async with open_scripted_api(tmp_path) as running:
        yield running


@pytest.fixture
def maps(kube_namespace):
    return f"/api/v1/namespaces/{kube_namespace}/configmaps"


@pytest.fixture
def impatient(monkeypatch):
    """Retry at once what needs a person. A virtual clock can't do that beside a real server."""
    original = NeedsAttention.__init__

    def retry_soon(self, message):
        original(self, message)
        self.retry_after = 0.05

    monkeypatch.setattr(NeedsAttention, "__init__", retry_soon)
