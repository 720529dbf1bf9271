import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from testbed.processes import until
from testbed.servers import Cluster

from ..helpers import cancel, is_free, keep, own_server, waiting


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


async def test_list_show_and_release(cli, app, locks):
    @app.job(locks.unique("{n}"), locks.without_overlapping("account:1", shared=True, backoff=600))
    async def report(n: int):
        pass

    lease, bystander = [await locks.acquire(f"account:{n}", ttl=100) for n in (1, 2)]
    await app.start_worker()
    handle = await app.send(report, 7)
    await waiting(locks, "account:1", 1)

    heading, *rows = map(str.split, (await cli("list"))[1].splitlines())
    assert heading[0] == "KEY"
    assert [(row[0], row[-1]) for row in rows] == [
        ("account:1", "1"),
        ("account:2", "0"),
        ("unique:report:7", "0"),
    ]
    assert rows[2][3:5] == ["report", app.id_of(handle)]
    (found,) = json.loads((await cli("list", "*:1", "--json"))[1])
    assert (found["key"], found["waiting"], found["holders"][0]["fence"]) == (
        "account:1",
        1,
        lease.fence,
    )
    status, shown = await cli("show", "account:1")
    assert status == 0 and all(text in shown for text in (lease.token, "parked", app.id_of(handle)))

    assert (await cli("release", "account:*"))[0] == 1
    status, said = await cli("release", "account:1")
    assert status == 0 and f"pid {os.getpid()}" in said
    await app.result(handle)
    assert await cli("release", "account:1") == (
        1,
        "aiolocks: 'account:1' is not held (see `aiolocks list`)\n",
    )
    assert await bystander.release()
    assert await cli("--namespace", "empty", "list", "--json") == (0, "[]\n")


async def test_control_characters_are_escaped(cli_process, locks):
    await locks.acquire(key := "a\x1b[2J\n\x9b\u202eé", ttl=100)
    for words in (["list"], ["show", key], ["release", key]):
        status, output = await cli_process(*words)
        assert status == 0 and r"a\x1b[2J\n\u009b\u202eé" in output


@own_server("user app on >right ~* +@all")
@pytest.mark.parametrize(
    ("url", "words", "status", "text"),
    [
        ("redis://app:hunter2@127.0.0.1:{port}", ["list"], 69, "password"),
        ("redis://app:hunter2@127.0.0.1:{port}", ["doctor"], 69, "password"),
        ("redis://:hunter2@127.0.0.1:{closed}", ["watch"], 69, "cannot be reached"),
        ("redis://127.0.0.1:{port}/99", ["run", "k", "--", "true"], 69, "DB index"),
        ("http://:hunter2@127.0.0.1", ["list"], 2, "not a valid URL"),
        ("", ["list"], 2, "AIOLOCKS_URL"),
        ("", ["redis://:hunter2@127.0.0.1", "list"], 2, "invalid choice"),
        ("redis://127.0.0.1:{port}", ["show", ""], 2, "empty"),
        ("redis://127.0.0.1:{port}", ["run", "k"], 2, "needs a command"),
        ("redis://127.0.0.1:{port}", ["run", "k", "echo", "hi"], 2, "needs `--`"),
        ("redis://127.0.0.1:{port}", ["run", "k", "ls", "-l"], 2, "needs `--`"),
        ("redis://127.0.0.1:{port}", ["show", "typo"], 0, "no lock, claim, rate or line"),
        ("redis://127.0.0.1:{port}", ["queues"], 0, "no job is parked"),
        ("redis://127.0.0.1:{port}", ["skip", "k"], 1, "no absent job"),
        ("redis://127.0.0.1:{port}", ["drop", "k", "--job", "7"], 1, "no job '7' is in"),
        ("redis://127.0.0.1:{port}", ["drop", "k", "--job", ""], 1, "no job '' is in"),
        ("redis://127.0.0.1:{port}", ["requeue", "nowhere:broker"], 2, "cannot import"),
        ("redis://127.0.0.1:{port}", ["run", "--wait=-1", "k", "--", "true"], 2, "wait"),
        ("redis://127.0.0.1:{port}", ["run", "k", "--", "no-such-program"], 127, "cannot run"),
    ],
)
async def test_a_mistake_gives_one_clear_line(cli_process, server, url, words, status, text):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        closed = probe.getsockname()[1]  # ephemeral, so no other test's server will take it
    got, output = await cli_process(*words, url=url.format(port=server.port, closed=closed))
    assert (got, output.count("\n")) == (status, 1)
    assert text in output and "hunter2" not in output


async def test_run_passes_on_arguments_status_and_the_fence(cli_process, locks):
    before = await locks.acquire("k", ttl=100)
    status, output = await cli_process("run", "k", "--", "echo", "ran")
    assert status == 75 and "is held by" in output and "ran" not in output
    script = 'echo "$AIOLOCKS_FENCE" "$@"; exit 3'
    running = asyncio.create_task(
        cli_process(
            "run", "--wait", "inf", "k", "--", "sh", "-c", script, "sh", "--", "--url", "$x"
        )
    )
    await waiting(locks, "k", 1)
    await before.release()
    status, output = await running
    fence, *arguments = output.split()
    assert (status, arguments) == (3, ["--", "--url", "$x"]) and int(fence) > before.fence
    assert await is_free(locks, "k")


async def test_run_passes_on_signals_and_leaves_the_line_on_one(start, locks):
    first = start(
        "run", "k", "--", "sh", "-c", "trap 'echo usr1' USR1; echo up; while :; do sleep 0.05; done"
    )
    await first.says("up")
    second = start("run", "k", "--wait", "60", "--", "true")
    await waiting(locks, "k", 1)
    second.signal(signal.SIGTERM)
    assert await second.exited() == 143
    first.signal(signal.SIGUSR1)
    await first.says("usr1")
    first.signal(signal.SIGTERM)
    assert await first.exited() == 143
    assert await is_free(locks, "k")


@pytest.mark.parametrize("how", ["the lock is lost", "it is killed"])
async def test_run_stops_the_command_and_its_children(start, locks, how):
    process = start(
        "run", "--ttl", "3", "k", "--", "sh", "-c", "trap '' TERM; sleep 100 & echo $! up; wait"
    )
    await process.says("up")
    grandchild = int(process.output.split()[0])
    assert is_running(grandchild)
    if how == "it is killed":
        process.kill()
    await locks.force_release("k")
    await until(lambda: not is_running(grandchild))
    assert await process.exited() == (-9 if how == "it is killed" else 70)


@pytest.fixture
async def terminal(server):
    """Starts the command on a terminal of its own, and returns its keyboard and screen."""
    keyboard, far_end = pty.openpty()
    os.set_blocking(keyboard, False)
    code = "import os, sys; os.login_tty(int(sys.argv.pop(1))); import aiolocks.__main__"
    children, seen = [], bytearray()

    def screen():
        with suppress(OSError):
            seen.extend(os.read(keyboard, 1 << 16))
        return seen.decode(errors="replace")

    def start(*words):
        command = [sys.executable, "-c", code, str(far_end), "--url", server.url, *words]
        children.append(subprocess.Popen(command, pass_fds=[far_end], stdout=far_end))
        return children[0], lambda text: os.write(keyboard, text), screen

    yield start
    children[0].kill()
    children[0].wait()
    os.close(keyboard)
    os.close(far_end)


async def test_run_lets_the_command_read_the_terminal(terminal):
    child, type_in, screen = terminal(
        "run", "k", "--", "sh", "-c", "echo name?; read name; echo hello $name"
    )
    await until(lambda: "name?" in screen())
    type_in(b"world\n")
    await until(lambda: "hello world" in screen() and child.poll() == 0)


async def test_watch_ranks_keys_and_restores_the_terminal(terminal, locks):
    tasks = [
        asyncio.create_task(keep(locks, key)) for key in ["quiet"] + ["warm"] * 2 + ["hot"] * 5
    ]
    await waiting(locks, "hot", 4)
    child, type_in, screen = terminal("watch")
    await until(lambda: "warm" in screen())
    assert screen().index("hot") < screen().index("warm") and "quiet" not in screen()
    await cancel(*tasks)
    await until(lambda: "Nobody is waiting" in screen())
    type_in(b"\x03")
    await until(lambda: screen().endswith("\x1b[?1049l") and child.poll() == 0)


@own_server("appendonly yes")
async def test_doctor_finds_parked_jobs_that_no_worker_serves(cli, app, locks, events):
    @app.job(locks.without_overlapping("k", shared=True, backoff=600))
    async def job():
        pass

    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(job)
        await events.wait("deferred")
        status, output = await cli("doctor")
        assert status == 0 and [line[:2] for line in output.splitlines()] == ["ok"] * 6
        await app.stop_workers()
        status, output = await cli("doctor")
        assert status == 1 and "no worker is serving" in output and "Start a worker" in output
    await app.start_worker()
    await app.result(handle)


@own_server(
    "maxmemory 1gb", "maxmemory-policy allkeys-lru", "user app on >pw ~* resetchannels +@all"
)
async def test_doctor_says_what_to_do(cli_process, server):
    status, output = await cli_process("doctor", url=f"redis://app:pw@127.0.0.1:{server.port}")
    assert status == 1
    assert all(text in output for text in ("noeviction", "appendonly yes", "denies access", "ACL"))


async def test_a_cluster_by_the_url_of_one_node(cli, cli_process, make_locks):
    with Cluster() as cluster:
        locks = make_locks(cluster.url)
        await asyncio.gather(*(locks.acquire(f"k{n}", ttl=100) for n in range(50)))
        assert len(json.loads((await cli("list", "--json", url=cluster.url))[1])) == 50
        assert (await cli("release", "k7", url=cluster.url))[0] == 0
        assert (await cli_process("run", "k7", "--", "true", url=cluster.url))[0] == 0
        status, output = await cli("doctor", url=cluster.url)
        assert (status, output.count("eviction")) == (0, 3)
        await locks.aclose()
