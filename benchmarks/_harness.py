"""What benchmarks share: peers' environments, measured child processes (on Linux) and the report."""

import contextlib
import fcntl
import functools
import http.client
import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parent.parent
MB = 1e6
SERVE = [sys.executable, "-m", "cachewatch", "serve", "--log-level", "warning"]

missed: list[str] = []


def hardware() -> str:
    processor = _proc_fields("/proc/cpuinfo").get("model name", platform.machine())
    memory = _bytes(_proc_fields("/proc/meminfo")["MemTotal"]) / 2**30
    return (
        f"{processor}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
    )


def figure(label: str, value: float, unit: str = "") -> None:
    print(f"  {label:52}{_number(value, unit)}", flush=True)


def ratio(
    label: str, ours: float, peer: float, unit: str = "", *, at_most: float | None = None, at_least: float | None = None
) -> float:
    """Print ours / peer, and the verdict if there is a target."""
    value = ours / peer if peer else float("inf")
    line = f"  {label:52}{_number(ours, unit)} against {_number(peer, unit)}: ratio {_number(value)}"
    if at_most is not None or at_least is not None:
        met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
        bounds = [f"{word} {bound:.3g}" for word, bound in (("at least", at_least), ("at most", at_most)) if bound]
        line += f" (target {' and '.join(bounds)}: {'met' if met else 'MISSED'})"
        if not met:
            missed.append(label)
    print(line, flush=True)
    return value


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of a virtual environment with just these packages, since peers' pins conflict."""
    directory = ROOT / ".tools" / "peers" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    python, stamp = directory / "bin" / "python", directory / "requirements.txt"
    wanted = "\n".join(requirements)
    with (directory.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"  installing {' '.join(requirements)}", file=sys.stderr, flush=True)
            subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
            install = subprocess.run([python, "-m", "pip", "install", *requirements], capture_output=True, text=True)
            if install.returncode:
                raise RuntimeError(f"could not install the peer {name}:\n{install.stderr}")
            stamp.write_text(wanted)
    return python


@functools.cache
def go_informer() -> Path:
    """The client-go peer. Its first build takes minutes, and Go keeps the work."""
    program = ROOT / ".tools" / "peers" / "informer"
    subprocess.run(["go", "build", "-o", program, "."], cwd=ROOT / "benchmarks" / "informer", check=True)
    return program


def cpu_of(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock_getcpuclockid; /proc counts only in 10 ms


def memory_of(pid: int) -> dict[str, int]:
    """In bytes, under Linux's names."""
    return {name: _bytes(text) for name, text in _proc_fields(f"/proc/{pid}/status").items() if text.endswith(" kB")}


class Usage(NamedTuple):
    """CPU seconds (user and system, all threads), and resident memory now and at its peak in bytes."""

    cpu: float
    rss: int
    peak: int

    def since(self, baseline: "Usage") -> "Usage":
        return Usage(self.cpu - baseline.cpu, self.rss - baseline.rss, self.peak - baseline.rss)


def median_usage(usages: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*usages, strict=True)))


class Child:
    """A process that is measured from outside and ended with the `with` block."""

    def __init__(self, argv: Sequence[object], **options: Any) -> None:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT} | options
        self.process = subprocess.Popen([str(word) for word in argv], **options)
        self.pid = self.process.pid

    def read_json(self) -> Any:
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.process.args} ended with status {self.process.wait()}")
        return json.loads(line)

    def send_line(self, line: str = "") -> None:
        print(line, file=self.process.stdin, flush=True)

    def usage(self) -> Usage:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args} ended with status {self.process.returncode}")
        status = _proc_fields(f"/proc/{self.pid}/status")
        return Usage(cpu_of(self.pid), _bytes(status["VmRSS"]), _bytes(status["VmHWM"]))

    def settle(self, quiet: float = 1, limit: float = 60) -> Usage:
        """The usage once the process has been nearly idle for `quiet` seconds, so that deferred work counts."""
        deadline, before = time.monotonic() + limit, self.usage()
        while True:
            time.sleep(quiet)
            after = self.usage()
            if after.cpu - before.cpu <= 0.025 * quiet or time.monotonic() > deadline:
                return after
            before = after

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.kill()


@contextlib.contextmanager
def fake_controller(*arguments: object) -> Iterator[dict[str, Any]]:
    """Run `python -m cachewatch.testing`, and give the details that it prints."""
    with Child([sys.executable, "-m", "cachewatch.testing", *arguments]) as child:
        yield child.read_json()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def http_get(url: str, timeout: float = 60) -> tuple[int, bytes]:
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=timeout)) as connection:
        connection.request("GET", f"{parts.path}?{parts.query}" if parts.query else parts.path)
        response = connection.getresponse()
        return response.status, response.read()


def wait_until_ready(url: str, child: Child | None = None, timeout: float = 600) -> None:
    """Ask until the answer is 200. `url` is a daemon's address, or any path of it in place of /readyz."""
    url = url if urlsplit(url).path else f"{url}/readyz"
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if child:
            child.usage()
        with contextlib.suppress(OSError):
            if http_get(url)[0] == 200:
                return
        time.sleep(0.1)
    raise TimeoutError(f"{url} did not answer 200 within {timeout} s")


def _proc_fields(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _bytes(kibibytes: str) -> int:
    return int(kibibytes.split()[0]) * 1024


def _number(value: float, unit: str = "") -> str:
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") + (f" {unit}" if unit else "")
