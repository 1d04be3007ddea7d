"""What `cachewatch check` can tell of triggers and actions without a connection."""

import json
import re

import pytest

from cachewatch import open_cache
from cachewatch.daemon import load_config
from cachewatch.kubernetes import may_be_same_resource
from tests.support.commands import invoke

KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
}
JUJU = '[sources.prod]\ntype = "demo"\nmodels = ["admin/shop", "lab-*"]\n'
CLUSTER = """[sources.cluster]
type = "kubernetes"
kubeconfig = "kubeconfig"
namespaces = ["web"]
resources = ["pods", { name = "widgets.example.com", namespaces = ["lab"] }]
"""
REPLICA = '[sources.up]\ntype = "upstream"\nurl = "http://127.0.0.1:1"\n'


@pytest.fixture
def check(tmp_path):
    def run(*, sources=JUJU + CLUSTER, action='command = ["true"]', trigger='kind = "unit"', code):
        (tmp_path / "kubeconfig").write_text(json.dumps(KUBECONFIG))
        text = f'state_dir = "state"\n{sources}[actions.a]\n{action}\n[[triggers]]\naction = "a"\n{trigger}'
        (tmp_path / "config.toml").write_text(text.replace("; ", "\n"))
        return invoke("check", tmp_path / "config.toml", code=code).messages

    return run


@pytest.mark.parametrize(
    ("trigger", "words"),
    [
        ('kind = "unti"; source = "prod"', 'kind: .*did you mean "unit"'),
        ('kind = "deployments"', "kind: no source has"),
        ('kind = "wigdets"', "kind: no source has"),
        ('kind = "pods"; source = "prod"', "kind: the source prod does not have"),
        ('kind = "unit"; source = "prd"', 'source: .*did you mean "prod"'),
        ('kind = "unit"; source = "prod"; scope = "shpo"', 'scope: .*"shpo".*shop'),
        ('kind = "po"; scope = "wbe"', "scope: .*web"),
        ('kind = "Widget"; scope = "web"', "scope: .*lab"),
        ('kind = "job"; source = "store"; scope = "shop"', "scope: .*no scopes"),
        ('kind = "unit"; where = "lief=alive"', 'where: .*did you mean "life"'),
        ('kind = "unit"; where = "workload_status.current!=eror"', 'where: .*did you mean "error"'),
    ],
)
def test_a_trigger_that_the_file_rules_out_is_refused(check, trigger, words):
    assert re.search(r"triggers\[0\]\." + words, check(trigger=trigger, code=2))


@pytest.mark.parametrize(
    "trigger",
    [
        'kind = "units"; scope = "prod:admin/shop"',
        'kind = "unit"; scope = "lab-2"',
        'kind = "unit"; scope = "0a1b2c3d-0000-4000-8000-000000000000"',
        'kind = "Pod"; scope = "cluster:web"; where = "status.phase=Failed"',
        'kind = "wg"',
        'kind = "job-history"; where = "status.state=error"',
    ],
)
def test_a_trigger_that_may_match_is_taken(check, trigger):
    check(trigger=trigger, code=0)


@pytest.mark.parametrize(
    ("trigger", "code"), [('kind = "wg"; scope = "lab"', 0), ('kind = "secrets"', 2), ('kind = "po"; scope = "web"', 2)]
)
def test_patterns_and_their_exclusions_count(check, trigger, code):
    sources = CLUSTER.partition("namespaces")[0] + 'resources = ["*", "!secrets"]; namespaces = ["!w*"]\n'
    check(sources=sources, trigger=trigger, code=code)


def test_a_replica_may_bring_anything(check):
    check(sources=REPLICA, trigger='kind = "thing"; source = "far"; scope = "x"', code=0)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("deploy", "deployments.apps", True),
        ("Deployment.v1.apps", "deploy", True),
        ("ingress", "ingresses.networking.k8s.io", True),
        ("NetworkPolicy", "netpol", True),
        ("ksvc", "services.serving.knative.dev", True),
        ("certificates", "certs", True),
        ("sa", "subnetassociations.example.com", True),
        ("svc", "pods", False),
        ("pods", "widgets", False),
        ("widgets.example.com", "widgets.example.org", False),
    ],
)
def test_names_that_may_stand_for_one_resource(one, other, same):
    assert may_be_same_resource(one, other) == same


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ('command = ["no-such-program"]', r"command\[0\]: there is no program"),
        ('command = ["ls -l"]', "an item of its own"),
        ('command = ["page.sh"]', r'write "\./page.sh"'),
        ('command = ["./pgae.sh"]', 'does not exist.* did you mean "page.sh"'),
        ('command = ["./page.sh"]', "not an executable file"),
        ('command = ["true"]; pool = "/defualt"', 'pool: .*did you mean "/default"'),
        ('command = ["true"]; needs = { slot = 1 }', 'needs: .*did you mean "slots"'),
        ('command = ["true"]; needs = { slots = 1e6 }', "can get at most"),
    ],
)
def test_an_action_that_could_never_run_is_refused(check, tmp_path, action, words):
    (tmp_path / "page.sh").write_text("#!/bin/sh\n")
    assert re.search(r"actions\.a.*" + words, check(action=action, code=2))


async def test_a_daemon_names_each_mistake_and_runs_the_rest(tmp_path, caplog):
    actions = '[actions.a]\ncommand = ["no-such-program"]\n[actions.b]\ncommand = ["true"]\n'
    trigger = '[[triggers]]\naction = "b"\nkind = "job"\nwhere = "naem!=x"\n'
    (tmp_path / "config.toml").write_text(f'state_dir = "state"\n{actions}{trigger}')
    configured = load_config(tmp_path / "config.toml").control
    async with configured.open_store() as (store, source), open_cache(source) as cache, configured.run(cache, store):
        jobs = configured.control.jobs
        ended = [await jobs.wait(await jobs.submit(action, "x")) for action in "ab"]
        assert [job.state for job in ended] == ["error", "success"]
        assert len(await jobs.list() + await jobs.history()) == 2  # the trigger did not fire
    errors = " ".join(record.getMessage() for record in caplog.records if record.levelname == "ERROR")
    assert re.search(r'command\[0\]: there is no program.*triggers\[0\]\.where: .*did you mean "name"', errors)


def test_a_pool_may_be_made_at_run_time(check, tmp_path):
    action = 'command = ["true"]; pool = "/later"'
    check(action=action, code=2)
    assert load_config(tmp_path / "config.toml").control  # a start, which makes the store
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "store.db").touch()
    check(action=action, code=0)
