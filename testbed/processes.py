"""Child processes that do not outlive whoever started them."""

import asyncio
import atexit
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent

_running, _claims = set(), []


@atexit.register
def _stop_all():
    for process in list(_running):
        if process.owner == os.getpid():
            process.kill()
    for claim in _claims:
        claim.close()


def exit_on_sigterm():
    """Makes SIGTERM unwind like Ctrl-C, so that the children are stopped."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it during a restart.

    The UDP port of that number stays bound for a time, which keeps other test processes off it.
    """
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as probe, socket.socket() as cluster_bus, suppress(OSError):
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            cluster_bus.bind(("127.0.0.1", port + 10_000))
            _claims.append(claim)
            if len(_claims) > 32:
                _claims.pop(0).close()
            return port
        claim.close()


async def until(condition, timeout=15, every=0.01):
    """The first true value of `condition`, which may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {_source(condition)}")
        await asyncio.sleep(every)


def _source(function):
    with suppress(OSError, TypeError):
        return inspect.getsource(function).strip()
    return repr(function)


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, *command, env=None, cwd=ROOT, **options):
        self.owner = os.getpid()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - open for the object's life
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT), **(env or {})},
            cwd=cwd,
            start_new_session=True,
            **options,
        )
        # pytest-xdist kills its workers on Ctrl-C, and then only a closing pipe is left to tell.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{self.popen.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _running.add(self)

    def __del__(self):
        self._log.close()

    @property
    def alive(self):
        return self.popen.poll() is None

    @property
    def output(self):
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def signal(self, number):
        if self in _running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        with self._reaper:
            self._reaper.kill()
        self.popen.wait()
        _running.discard(self)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def wait_for(self, *texts, timeout=30):
        """Blocks until one of the texts is in the output."""
        deadline = time.monotonic() + timeout
        while True:
            alive = self.alive
            if any(text in self.output for text in texts):
                return
            if not alive or time.monotonic() > deadline:
                raise RuntimeError(f"{self.popen.args} never said {texts}:\n{self.output[-3000:]}")
            time.sleep(0.005)

    async def says(self, *texts, timeout=30):
        await asyncio.to_thread(self.wait_for, *texts, timeout=timeout)

    async def exited(self, timeout=30):
        await until(lambda: not self.alive, timeout)
        self.kill()  # its children, if any are left
        return self.popen.returncode


def python(code, *args, **options):
    return Process(sys.executable, "-c", code, *args, **options)
