from tests.support.kube_fixtures import crash_lab, kube_lab, kube_namespace, second_kube_lab  # noqa: F401
