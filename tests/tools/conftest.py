import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import pytest

from aiolocks import Locks
from aiolocks.cli import main
from testbed.processes import Process


@pytest.fixture
def start(server, spawn):
    def start(*words, url=server.url, env=()):
        env = {"AIOLOCKS_URL": url, **dict(env)}
        return spawn(Process(sys.executable, "-m", "aiolocks", *words, env=env))

    return start


@pytest.fixture
def cli_process(start):
    async def cli_process(*words, **options):
        process = start(*words, **options)
        return await process.exited(60), process.output

    return cli_process


@pytest.fixture
def cli(server, virtual_loop):
    """The command on the test's own event loop, for when it needs no signals and cannot fail."""

    def connect(url, **options):
        return Locks(server.url.client() if virtual_loop else url, **options)

    async def cli(*words, url=server.url):
        # So that `main` returns its coroutine, where it would have run it.
        stub = SimpleNamespace(run=lambda work: work)
        with redirect_stdout(output := StringIO()), redirect_stderr(output):
            with mock.patch.multiple("aiolocks.cli", asyncio=stub, Locks=connect):
                work = main([f"--url={url}", *words])
            return await work, output.getvalue()

    return cli
