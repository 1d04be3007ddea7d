"""Controller, daemon, replica daemon and embedded client, as real processes that are killed under load."""

import contextlib
import json
import random
import signal

import cachewatch
from cachewatch import juju
from cachewatch.reading import engine_of
from tests.support.daemon import Daemon, free_ports
from tests.support.juju.fake import fake_process, source_for
from tests.support.waiting import eventually

KINDS = ("model", "application", "unit", "machine", "relation", "charm")


class Chain:
    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self._ports = {name: free_ports(1)[0] for name in ("controller", "daemon", "replica")}
        self.url = f"http://127.0.0.1:{self._ports['replica']}"
        self.links = {}
        self.start_controller()
        (directory / "ca.pem").write_text(self.links["controller"].ca_cert)
        (directory / "password").write_text(self.links["controller"].password)
        self._configure(
            "daemon",
            f'type = "juju"\nendpoints = {json.dumps(self.links["controller"].endpoints)}\nuser = "admin"\n'
            'ca_cert_file = "ca.pem"\npassword_file = "password"\nstatus_interval = "off"',
        )
        self._configure("replica", f'type = "upstream"\nurl = "http://127.0.0.1:{self._ports["daemon"]}"')
        self.start("daemon")
        self.start("replica")

    def _configure(self, name, source):
        top = f'listen = "127.0.0.1:{self._ports[name]}"\nstate_dir = "{name}"\nsave_interval = "10ms"\n'
        (self._directory / f"{name}.toml").write_text(f'{top}[sources.prod]\nidle_timeout = "3s"\n{source}\n')

    def start_controller(self, units=1500, rate=300):
        arguments = ("--models", 3, "--units", units, "--change-rate", rate, "--port", self._ports["controller"])
        process = fake_process(*arguments, "--state-dir", self._directory / "controller")
        self.links["controller"] = self._stack.enter_context(process)

    def start(self, name):
        if name == "controller":
            self.start_controller()
        else:
            self.links[name] = daemon = Daemon(self._directory / f"{name}.toml", listen=None).start()
            self._stack.callback(daemon.kill)
            assert "set aside" not in daemon.log

    def kill(self, name, *, while_saving=False):
        if while_saving:
            partial = self._directory / name / "prod.snapshot.partial"
            eventually(partial.exists)
        self.links[name].process.kill()
        self.links[name].process.wait()


def served_form(handle):
    state = engine_of(handle).state
    items = [item for kind in KINDS for item in handle.items(kind)]
    tables = {key: state.table(key.source, key.kind) for key, _ in items}
    return {key: tables[key].kind.to_json(tables[key].redacted(value)) for key, value in items}


def test_the_chain_converges_and_never_passes_old_data_for_fresh(tmp_path):
    chance = random.Random(5)
    with contextlib.ExitStack() as stack:
        chain = Chain(tmp_path, stack)
        client = stack.enter_context(cachewatch.start(cachewatch.UpstreamSource(chain.url, idle_timeout=3)))
        client.ready(timeout=120)
        count = len(client.list(juju.Unit))

        def is_stale():
            units = client.list(juju.Unit)
            assert len(units) == count  # nothing is evicted, whatever dies
            return units.stale

        def flows():
            goal = client.revision + chance.randrange(1, 200)
            eventually(lambda: not is_stale() and client.revision >= goal)

        for round_, name in enumerate(chance.sample(["controller", "daemon", "replica"] * 2, 6)):
            flows()
            chain.kill(name, while_saving=name != "controller" and round_ % 2 == 0)
            eventually(is_stale)
            chain.start(name)

        flows()
        paused = chain.links["daemon"].process  # a silent link, which only the deadline finds
        paused.send_signal(signal.SIGSTOP)
        eventually(is_stale)
        paused.send_signal(signal.SIGCONT)

        chain.kill("controller")
        chain.start_controller(units=900, rate=0)
        with cachewatch.start(source_for(chain.links["controller"], status_interval="off")) as direct:
            direct.ready(timeout=120)
            truth = served_form(direct)
        eventually(lambda: served_form(client) == truth and not client.list(juju.Unit).stale)
        assert len(client.list(juju.Unit)) < count
