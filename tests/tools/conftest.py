import sys

import pytest

from testbed.processes import Process


@pytest.fixture
def start(server, spawn):
    def start(*words, url=server.url, env=()):
        env = {"AIOLOCKS_URL": url, **dict(env)}
        return spawn(Process(sys.executable, "-m", "aiolocks", *words, env=env))

    return start


@pytest.fixture
def cli(start):
    async def cli(*words, **options):
        process = start(*words, **options)
        return await process.exited(60), process.output

    return cli
