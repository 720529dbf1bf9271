"""Finding the server, timing out fairly, and saying so when it goes wrong."""

import asyncio
import logging
import math
import time
import uuid
from contextlib import ExitStack

import pytest
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import Connection

from aiolocks import LockLost, Locks, LockUnavailable
from aiolocks.cli.doctor import _examine
from aiolocks.store.failures import Failure
from aiolocks.store.layout import LOCK, Layout
from aiolocks.store.link import Link
from aiolocks.store.servers import Servers
from aiolocks.store.survey import ServerInfo
from testbed.processes import until
from testbed.proxy import Proxy
from testbed.servers import Cluster, Server

from ..helpers import held, keep, own_server, subscribed, take, virtual, waiting
from .test_topologies import documented_acl, hand_off, is_primary

pytestmark = pytest.mark.each_env


@pytest.fixture
def lines(caplog):
    """What aiolocks has logged at a level so far."""
    caplog.set_level(logging.INFO, "aiolocks")
    return lambda level: [
        r.getMessage() for r in caplog.records if r.name == "aiolocks" and r.levelname == level
    ]


def connections_made(server):
    return server.client.info("stats")["total_connections_received"]


def sentinel_of(port, host="127.0.0.1", epoch=0):
    """A lone sentinel, which cannot fail over by itself."""
    settings = f"sentinel monitor main {host} {port} 2", f"sentinel config-epoch main {epoch}"
    return Server(*settings, sentinel=True)


def addresses(*servers):
    return [("127.0.0.1", each.port) for each in servers]


# Sentinel and shards


async def test_a_holder_leaves_a_replaced_primary_that_still_answers(make_locks):
    with ExitStack() as stack:
        old = stack.enter_context(Server("repl-diskless-sync-delay 0"))
        new = stack.enter_context(Server(f"replicaof 127.0.0.1 {old.port}"))
        await until(lambda: new.client.info()["master_link_status"] == "up")
        # The first sentinel never hears of the failover, and the second is cut off from `old`.
        way = stack.enter_context(Proxy(old.port))
        stale, informed = (stack.enter_context(sentinel_of(p)) for p in (old.port, way.port))
        informed.do("SENTINEL", "SET", "main", "down-after-milliseconds", 60_000)
        old.do("ACL", "SETUSER", "default", "-publish")  # which keeps the sentinels apart
        new.do("ACL", "SETUSER", "default", "-publish")
        await until(lambda: "slaves=1" in informed.do("INFO", "sentinel"))
        old.do("ACL", "SETUSER", "default", "-psync", "-sync")
        old.do("CLIENT", "KILL", "TYPE", "replica")
        locks = make_locks(Sentinel(addresses(stale, informed)).master_for("main"))
        holder = asyncio.create_task(keep(locks, "k", ttl=3))
        await held(locks, "k")
        old.do("ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client")
        await until(lambda: fails_over(informed))
        await until(lambda: is_primary(new))
        with pytest.raises(LockLost, match="'k'"):
            await asyncio.wait_for(holder, 10)
        assert old.do("ROLE")[0] == "master"
        new.do("ACL", "SETUSER", "default", "+publish")
        await hand_off(make_locks(new.url), locks, "next")  # its wake-ups have moved too
        await locks.aclose()


def fails_over(sentinel):
    try:
        return sentinel.do("SENTINEL", "FAILOVER", "main")
    except Exception as error:
        assert "NOGOODSLAVE" in str(error)


@pytest.mark.parametrize("kind", ["sentinels", "cluster"])
async def test_silent_seeds_do_not_add_up(server, kind):
    with ExitStack() as stack:
        seeds = [stack.enter_context(Proxy(server.port)) for _ in range(8)]
        for seed in seeds:
            seed.silent = True
        if kind == "sentinels":
            client = Sentinel(addresses(*seeds)).master_for("main")
        else:
            client = RedisCluster(startup_nodes=[ClusterNode(*a) for a in addresses(*seeds)])
        async with Locks(client) as locks, asyncio.timeout(10):  # one at a time would take 32 s
            with pytest.raises(LockUnavailable, match="no reply in time"):
                await locks.inspect("k")


async def test_min_other_sentinels_is_honoured():
    with Server() as primary, sentinel_of(primary.port) as sentinel:
        client = Sentinel(addresses(sentinel), min_other_sentinels=1).master_for("main")
        async with Locks(client) as locks:
            with pytest.raises(LockUnavailable, match="knows 0 others"):
                await locks.inspect("k")


async def test_force_master_ip_is_honoured(server):
    if not hasattr(Sentinel([]), "_force_master_ip"):
        pytest.skip("this redis-py has no force_master_ip")
    with sentinel_of(server.port, host="127.0.0.2") as sentinel:
        client = Sentinel(addresses(sentinel), force_master_ip="127.0.0.1").master_for("main")
        async with Locks(client) as locks:
            assert (await take(locks, "k")).fence


@own_server("cluster-enabled yes", "rename-command CLUSTER HIDDEN")
async def test_shards_behind_one_address(locks, other, server, lines):
    server.do("HIDDEN", "ADDSLOTS", *range(16384))
    await until(lambda: "cluster_state:ok" in server.do("HIDDEN", "INFO"))
    for key in "abc":
        await hand_off(locks, other, key)
    assert not lines("WARNING")


async def test_a_cluster_that_hides_its_slots_is_named_as_the_cause():
    with Cluster() as cluster:
        cluster.nodes[0].do("ACL", "SETUSER", "default", "-cluster")
        async with Locks(cluster.url) as locks:
            asked = (locks.inspect(f"k{n}") for n in range(20))
            assert "CLUSTER SLOTS fails" in str(
                await asyncio.gather(*asked, return_exceptions=True)
            )


# Timeouts


async def test_a_slow_event_loop_still_reconnects(make_locks, proxy):
    locks, loop = make_locks(proxy.url), asyncio.get_running_loop()

    def block():
        nonlocal next_pass
        time.sleep(0.4)
        next_pass = loop.call_soon(block)

    async with locks.lock("k") as lease:
        next_pass = loop.call_soon(block)
        proxy.cut()
        try:
            await lease.extend(30)
        finally:
            next_pass.cancel()


@virtual
@pytest.mark.parametrize(("lease", "most"), [("ended", 0), ("going on", 1)])
async def test_a_short_lease_does_not_make_a_slow_server_unusable(make_locks, proxy, lease, most):
    locks = make_locks(proxy.url)
    await subscribed(locks)
    if lease == "ended":
        await take(locks, "k", ttl=1)
        await asyncio.sleep(1)
    before, proxy.delay = proxy.connections_made, 0.4
    for _ in range(4):
        if lease == "going on":
            locks._space.loop_state().store.link.hurry_for(2)
        await locks.inspect("k")
        await locks._space.loop_state().store.link.flush()
    assert proxy.connections_made - before == most


# Settings


@pytest.mark.parametrize(
    ("redis", "text"),
    [
        (lambda: "redis://:hunter2@127.0.0.1?ssl=true", "'ssl'.*rediss://"),
        (lambda: "redis://127.0.0.1?ssl_cert_reqs=none", "'ssl_cert_reqs'.*rediss://"),
        (lambda: "redis://127.0.0.1?pasword=hunter2", "'pasword' is unknown"),
        (lambda: "redis://127.0.0.1/one", "not a valid URL"),
        (lambda: "redis://:1?hunter2=x@127.0.0.1", "not a valid URL"),
        (lambda: Redis.from_url("redis://127.0.0.1?ssl=true"), "'ssl'.*rediss://"),
        (lambda: Sentinel([]).slave_for("main"), "master_for"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(redis, text):
    with pytest.raises(ValueError, match=text) as caught:
        Locks(redis())
    assert "hunter2" not in str(caught.value)


async def test_settings_for_pools_and_replies_are_accepted(make_locks, server):
    query = "max_connections=1&decode_responses=true&socket_timeout=1&protocol=3&ssl=false"
    assert await take(make_locks(f"{server.url}?{query}&health_check_interval=1&timeout=1"), "k")


async def test_a_connection_class_of_ones_own_gets_its_settings(make_locks, server):
    class Tunnel(Connection):
        def __init__(self, through, **settings):
            super().__init__(**settings | {"port": through})

    client = Redis.from_url("redis://127.0.0.1", connection_class=Tunnel, through=server.port)
    assert await take(make_locks(client), "k")


@own_server("unixsocket {folder}/redis.sock", "user app on >pw ~* &* +@all")
@pytest.mark.parametrize("way", ["host", "socket", "sentinel"])
async def test_arq_settings(make_locks, server, way):
    arq = pytest.importorskip("arq.connections")
    with sentinel_of(server.port) as sentinel:
        where = {
            "host": {"host": "127.0.0.1", "port": server.port},
            "socket": {"unix_socket_path": f"{server.folder}/redis.sock"},
            "sentinel": {"host": addresses(sentinel), "sentinel": True, "sentinel_master": "main"},
        }
        locks = make_locks(
            arq.RedisSettings(**where[way], database=2, username="app", password="pw")
        )
        await hand_off(make_locks(f"{server.url}/2"), locks)
        assert "app" in {each["user"] for each in server.client.client_list()}


async def test_arq_settings_that_ask_for_tls_send_nothing_in_the_clear(server):
    arq = pytest.importorskip("arq.connections")
    settings = arq.RedisSettings("127.0.0.1", server.port, ssl=True, ssl_ca_data="nonsense")
    async with Locks(settings) as locks:
        with pytest.raises(LockUnavailable, match="cadata"):
            await locks.inspect("k")


def test_an_eviction_policy_that_is_not_told_is_unknown():
    info = ServerInfo("server", {"redis_version": "7.0.0", "aof_enabled": "1"})
    (finding,) = (each for each in _examine(info) if each.topic == "eviction")
    assert finding.text.startswith("unknown") and not info.keeps_messages


@pytest.mark.parametrize("hidden", [(), ("rename-command INFO ''",)])
async def test_a_missing_password_is_named_as_the_cause(hidden):
    with Server("requirepass secret", *hidden) as server:
        async with Locks(server.url) as locks:
            with pytest.raises(LockUnavailable, match="needs a password"):
                await locks.inspect("k")


@own_server()
async def test_a_client_name_is_set_if_the_acl_allows_it(make_locks, server):
    name, *rules = documented_acl()
    server.do("ACL", "SETUSER", name, *rules)
    least = make_locks(f"redis://{name}:secret@127.0.0.1:{server.port}?client_name=denied")
    await hand_off(least, make_locks(f"{server.url}?client_name=allowed"))
    assert {each["name"] for each in server.client.client_list()} == {"", "allowed"}


# The log


@virtual
async def test_an_outage_is_logged_once_and_a_reconnect_not_at_all(make_locks, proxy, lines):
    locks = make_locks(proxy.url)
    await subscribed(locks)
    proxy.cut()
    await take(locks, "k")
    assert not lines("WARNING") and not lines("INFO")
    proxy.go_down()
    with pytest.raises(LockUnavailable):
        await locks.inspect("k")
    proxy.come_back()
    await hand_off(make_locks(), locks)
    (began,), (ended,) = lines("WARNING"), lines("INFO")
    assert "cannot be reached" in began and "is over" in ended


async def test_an_outage_of_a_cluster_is_logged_once(lines):
    with Cluster() as cluster:
        async with Locks(cluster.url) as locks:
            await locks.inspect("k")
            for node in cluster.nodes:
                node.kill()
            await asyncio.gather(
                *(locks.inspect(f"{n}") for n in range(30)), return_exceptions=True
            )
    assert len(lines("WARNING")) == 1


@pytest.mark.parametrize("command", ["SUBSCRIBE", "PUBLISH"])
async def test_a_server_without_a_command_for_wake_ups_is_warned_of(command, lines):
    with Server(f"rename-command {command} ''") as server:
        async with Locks(server.url) as locks:
            await take(locks, "k")
            (warning,) = await until(lambda: lines("WARNING"), timeout=5)
    assert f"denies {command}" in warning and "unknown command" in warning


@own_server()
async def test_wake_ups_that_cannot_connect_are_warned_of_until_they_can(locks, server, lines):
    async def warned():
        await locks.inspect("k")
        return lines("WARNING")

    await subscribed(locks)
    server.client.config_set("maxclients", 2)  # this client and the pipe
    server.client.client_kill_filter(_type="pubsub")
    await until(warned, timeout=5)
    server.client.config_set("maxclients", 100)
    await until(lambda: lines("INFO"))
    (warning,) = lines("WARNING")
    assert "wake-ups" in warning


@own_server("user app on >pw ~* resetchannels +@all")
async def test_wake_ups_start_once_the_acl_is_mended(make_locks, server, lines, monkeypatch):
    monkeypatch.setattr("aiolocks.store.subscriber.ASK_AGAIN_AFTER", 0.05, raising=False)
    locks = make_locks(f"redis://app:pw@127.0.0.1:{server.port}")
    await take(locks, "k")
    await until(lambda: lines("WARNING"))
    server.do("ACL", "SETUSER", "app", "allchannels")
    await until(lambda: lines("INFO"), timeout=5)
    await hand_off(make_locks(), locks)
    assert len(lines("WARNING")) == 1


# One operation's trouble


class Client:
    def served_queues(self):
        return []

    def receive(self, notices, bodies):
        raise RuntimeError("a bug in the client")

    def catch_up(self):
        pass


@pytest.fixture
async def link(server, monkeypatch):
    monkeypatch.setattr("aiolocks.store.link.REFUSALS_OVER_AFTER", 0.1, raising=False)
    link = Link(Servers(server.url), Layout("aiolocks"), Client())
    yield link
    await link.close()


def inspect(link, key="k", decode=None):
    return link.submit(("operator.inspect", link.layout.shards[0], LOCK, key), decode)


@pytest.mark.parametrize(
    "text",
    [
        "OOM command not allowed when used memory > 'maxmemory'.",
        "WRONGTYPE Operation against a key holding the wrong kind of value",
    ],
)
async def test_many_refusals_are_logged_once(link, lines, text):
    for _ in range(100):
        link.refused(text)
    (warning,) = lines("WARNING")
    assert text in warning and not lines("INFO")
    await until(lambda: lines("INFO"))
    link.refused(text)
    assert len(lines("WARNING")) == 2


@pytest.mark.parametrize(("value", "cause"), [(uuid.uuid4(), "UUID"), (math.nan, "float")])
async def test_an_operation_that_cannot_be_encoded_fails_alone(link, value, cause):
    first, bad, last = await asyncio.gather(inspect(link), inspect(link, value), inspect(link))
    assert bad.own and cause in bad.reason
    assert not isinstance(first, Failure) and last == first
    assert await inspect(link, value) == bad  # with nothing else to send


async def test_a_reply_that_cannot_be_decoded_fails_alone(link):
    answers = inspect(link, decode=lambda result: 1 / 0), inspect(link)
    bad, good = await asyncio.wait_for(asyncio.gather(*answers), 5)
    assert "ZeroDivisionError" in bad.reason and not isinstance(good, Failure)


@own_server()
async def test_a_client_that_raises_on_a_notice_gets_nothing_sent_twice(locks, server, errors):
    link = locks._space.loop_state().store.link
    await subscribed(locks)
    link.receive, before = Client().receive, connections_made(server)
    async with locks.lock("k", ttl=1):
        waiter = asyncio.create_task(take(locks, "k", ttl=1))
        await waiting(locks, "k", 1)
        others = [asyncio.create_task(take(locks, "k", ttl=1)) for _ in range(3)]
        await waiting(locks, "k", 4)
    await asyncio.gather(waiter, *others)
    assert errors() and connections_made(server) == before
