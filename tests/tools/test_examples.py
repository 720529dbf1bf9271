import sys

import pytest

from testbed.processes import ROOT, Process

EXAMPLES = ROOT / "examples"
WORKERS = {
    "arq": (["arq", "arq_jobs.WorkerSettings"], "redis_version="),
    "taskiq": (["taskiq", "worker", "taskiq_jobs:broker", "--workers", 1], "Started process"),
}


@pytest.fixture
def start(server, spawn):
    env = {"REDIS_URL": server.url}
    return lambda *words: spawn(Process(sys.executable, *words, env=env, cwd=EXAMPLES))


async def test_plain_lock(start):
    example = start("plain_lock.py")
    assert (await example.exited(), example.output) == (0, "balance: 100\n")


async def test_logging_listener(start):
    example = start("logging_listener.py")
    assert await example.exited() == 0
    assert sorted(line for line in example.output.splitlines() if line.startswith("shop")) == [
        "shop: acquired 'stock'",
        "shop: count_stock was not run: busy",
        "shop: released 'stock'",
        "shop: skipped 'stock'",
    ]


async def test_jobs(start, framework):
    command, ready = WORKERS[framework]
    await start("-m", *command).says(ready)
    example = start(f"{framework}_jobs.py")
    assert await example.exited() == 0, example.output
    printed = [line for line in example.output.splitlines() if not line.startswith("skipped")]
    assert printed[-2:] == ["reports queued: 1", "balance: 50"]
