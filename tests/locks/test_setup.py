"""Building a Locks, and using it wherever programs do."""

import asyncio
import gc
import math
from datetime import timedelta

import pytest
import redis
import redis.asyncio

from aiolocks import Locks, LockUnavailable
from testbed.processes import free_port, python

from ..helpers import names, own_server, take, waiting

pytestmark = pytest.mark.each_env

URL = "redis://127.0.0.1:1"


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: Locks(redis.Redis()), TypeError, "synchronous"),
        (lambda: Locks(None), TypeError, "URL or a redis.asyncio client"),
        (lambda: Locks(redis.asyncio.Sentinel([])), TypeError, "master_for"),
        (lambda: Locks("localhost:6379"), ValueError, "not a valid URL"),
        (lambda: Locks(URL, ttl=0), ValueError, "ttl"),
        (lambda: Locks(URL, ttl=None), TypeError, "ttl"),
        (lambda: Locks(URL, ttl=math.inf), ValueError, "ttl"),
        (lambda: Locks(URL, namespace=""), ValueError, "namespace"),
        (lambda: Locks(URL, namespace="{a}"), ValueError, "namespace"),
        (lambda: Locks(URL).lock(""), ValueError, "empty"),
        (lambda: Locks(URL).lock("é" * 513), ValueError, "1026 bytes"),
        (lambda: Locks(URL).lock("\ud800"), ValueError, "Unicode"),
        (lambda: Locks(URL).lock(42), TypeError, "key must be a str"),
        (lambda: Locks(URL).lock("k", ttl=timedelta(0)), ValueError, "ttl"),
        (lambda: Locks(URL).lock("k", wait=-1), ValueError, "wait"),
        (lambda: Locks(URL).lock("k", wait=True), TypeError, "wait"),
        (lambda: Locks(URL).lock("k", max_hold=math.nan), ValueError, "max_hold"),
        (lambda: Locks(URL).lock("k", limit=0), ValueError, "limit"),
        (lambda: Locks(URL).lock("k", limit=1001), ValueError, "limit"),
        (lambda: Locks(URL).lock("k", limit="2"), TypeError, "limit"),
    ],
)
def test_bad_input_names_its_cause(build, error, text):
    with pytest.raises(error, match=text):
        build()


@pytest.mark.parametrize(
    "options", [{}, {"decode_responses": True}, {"protocol": 2}, {"protocol": 3}]
)
async def test_a_client_is_used_for_its_settings_and_left_open(make_locks, server, options):
    client = redis.asyncio.Redis(host="127.0.0.1", port=server.port, db=3, **options)
    await client.ping()
    async with make_locks(client) as locks:
        async with locks.lock("k"):
            waiter = asyncio.create_task(take(make_locks(f"{server.url}/3"), "k"))
            await waiting(locks, "k", 1)
            assert (await names(locks), await names(make_locks())) == (["k"], [])
        await asyncio.wait_for(waiter, 5)
    assert client.connection_pool._available_connections[0].is_connected
    await client.connection_pool.disconnect()


async def test_a_namespace_is_text_and_not_a_pattern(make_locks):
    async with make_locks(namespace="ab").lock("k"):
        assert await names(make_locks(namespace="a*")) == []


@own_server()
def test_a_new_event_loop_each_time_leaks_no_connection(server):
    locks = Locks(server.url)
    fences = [asyncio.run(take(locks, "k")).fence for _ in range(5)]
    gc.collect()
    assert fences == sorted(set(fences))
    assert not locks._space.loop_states
    assert server.client.info()["connected_clients"] <= 2


async def test_fork(locks, server, spawn):
    code = """if True:
        import asyncio, gc, os, sys, aiolocks
        locks = aiolocks.Locks(sys.argv[1], ttl=1)
        async def child():
            async with locks.lock("k") as lease:
                print("child", (await locks.inspect("k")).holders[0].pid == os.getpid())
        async def main():
            async with locks.lock("k"):
                if (pid := os.fork()) == 0:
                    gc.collect()
                    asyncio.run(child())
                    os._exit(0)
                while not (await locks.inspect("k")).waiting:
                    await asyncio.sleep(0.01)
                print("parent")
            os.waitpid(pid, 0)
        asyncio.run(main())"""
    process = spawn(python(code, server.url, env={"PYTHONWARNINGS": "ignore"}))
    assert await process.exited() == 0
    assert process.output == "parent\nchild True\n"


async def test_the_password_is_never_shown(caplog):
    with pytest.raises(ValueError) as bad_url:
        Locks("redis://user:hunter2/@127.0.0.1")
    caplog.set_level("DEBUG")
    async with Locks(f"redis://:hunter2@127.0.0.1:{free_port()}") as locks:
        with pytest.raises(LockUnavailable) as unreachable:
            await locks.inspect("k")
    assert bad_url.value.__suppress_context__
    assert "hunter2" not in f"{bad_url.value} {unreachable.value} {locks!r} {caplog.text}"


@pytest.mark.parametrize("extra", ["arq", "taskiq"])
async def test_an_integration_without_its_extra_says_what_to_install(spawn, extra):
    code = f"import sys; sys.modules['{extra}'] = None; import aiolocks.integrations.{extra}"
    process = spawn(python(code))
    assert await process.exited() == 1
    assert f"aiolocks[{extra}]" in process.output.splitlines()[-1]


async def test_importing_pulls_in_no_framework(spawn):
    process = spawn(python("import sys, aiolocks; print(*sys.modules)"))
    await process.exited()
    assert "aiolocks.locks" in process.output.split()
    assert not {"arq", "taskiq", "pydantic", "rich"} & set(process.output.split())
