import pytest

from tests.support.kube_fixtures import crash_lab, kube_lab, kube_namespace, second_kube_lab  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def own_state_home(tmp_path_factory):
    """A daemon with jobs and no state directory keeps files in the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield
