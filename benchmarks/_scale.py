"""What the scale benchmarks share: a controller and a daemon that take commands."""

import contextlib
import json
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._harness import Child, free_port
from .juju_sync import write_config


class Obedient(Child):
    def tell(self, *command: object) -> None:
        self.send_line(json.dumps(command))

    def ask(self, *command: object) -> Any:
        self.tell(*command)
        return self.read_json()

    def __exit__(self, *exception: object) -> None:
        self.process.kill()  # a last save of a million entities would only hold up the next benchmark
        super().__exit__(*exception)


class Controller(Obedient):
    def __init__(self, *, models: int, units_per_model: int, units_per_application: int = 20) -> None:
        module = f"{__package__}._scale_controller"
        super().__init__([sys.executable, "-m", module, models, units_per_model, units_per_application])
        self.details = self.read_json()


class Daemon(Obedient):
    def __init__(self, directory: Path, controller: Controller, *, status: bool, save_interval: str | None) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.snapshot = directory / "state" / "fleet.snapshot"
        config = write_config(directory, controller.details, self.address, status)
        if save_interval:
            config.write_text(f'state_dir = "state"\nsave_interval = "{save_interval}"\n{config.read_text()}')
        super().__init__(
            [sys.executable, "-m", f"{__package__}._scale_daemon", "serve", config, "--log-level", "error"]
        )
        self.at_start = self.read_json()

    def request(self, target: str) -> socket.socket:
        """A connection on which the answer is yet to be read."""
        host, port = self.address.split(":")
        connection = socket.create_connection((host, int(port)), timeout=120)
        connection.sendall(f"GET {target} HTTP/1.0\r\nHost: {self.address}\r\n\r\n".encode())
        return connection


@contextlib.contextmanager
def open_daemon(controller: Controller, *, status: bool = False, save_interval: str | None = None) -> Iterator[Daemon]:
    with (
        tempfile.TemporaryDirectory() as directory,
        Daemon(Path(directory), controller, status=status, save_interval=save_interval) as daemon,
    ):
        yield daemon


def skip_snapshot(stream: socket.socket) -> None:
    tail = b""
    while b'"type":"synced"' not in tail:
        if not (data := stream.recv(1 << 20)):
            raise RuntimeError(f"the stream ended with {tail!r}")
        tail = tail[-20:] + data
