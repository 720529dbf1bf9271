"""Sentinel, Cluster, TLS, ACLs, Unix sockets and uvloop."""

import asyncio
import re
import subprocess
from collections import defaultdict
from contextlib import asynccontextmanager, suppress

import pytest
import redis
from redis.asyncio import RedisCluster, Sentinel
from redis.crc import key_slot

from aiolocks import LockLost, Locks, LockUnavailable
from testbed.processes import ROOT, free_port, until
from testbed.servers import Cluster, Sentinels, Server, leftovers

from ..conftest import Events
from ..helpers import Overlaps, cancel, names, own_server, take, waiting

pytestmark = pytest.mark.each_env


async def hand_off(first, second, key="k"):
    async with first.lock(key) as lease:
        waiter = asyncio.create_task(take(second, key))
        await waiting(first, key, 1)
        assert await names(second) == [key]
    assert (await asyncio.wait_for(waiter, 5)).fence > lease.fence  # woken, and not by a heartbeat


class Load:
    def __init__(self):
        self.overlaps, self.fences, self.errors, self.count = Overlaps(), defaultdict(list), [], 0

    @asynccontextmanager
    async def on(self, clients, keys):
        async def work(locks, key):
            while True:
                try:
                    async with locks.lock(key) as lease:
                        self.fences[key].append(lease.fence)
                        await self.overlaps.visit(key, 0.01)
                    self.count += 1
                except (LockLost, LockUnavailable) as error:
                    self.errors.append(error)

        tasks = [asyncio.create_task(work(locks, key)) for locks in clients for key in keys]
        try:
            await self.more(100)
            yield self
            await self.more(100)
        finally:
            await cancel(*tasks)
        assert all(fences == sorted(set(fences)) for fences in self.fences.values())

    async def more(self, count):
        target = self.count + count
        await until(lambda: self.count >= target, timeout=40)


def is_primary(server):
    with suppress(redis.ConnectionError):  # the sentinels disconnect its clients
        return server.do("ROLE")[0] == "master"


async def test_a_sentinel_failover_under_load(make_locks):
    with Sentinels() as group:
        unreachable = ("127.0.0.1", free_port())
        sentinel = Sentinel([unreachable, *group.addresses])
        clients = [make_locks(sentinel.master_for(group.service), ttl=10) for _ in range(2)]
        async with clients[0].lock("steady", ttl=60) as steady:
            async with Load().on(clients, [f"k{n}" for n in range(5)]):
                group.primary.kill()
                await until(lambda: is_primary(group.replica), timeout=40)
            await steady.extend(60)
        # What the replica never heard of is released by its lease, at the latest.
        await until(lambda: not leftovers(group.replica))
        await hand_off(*clients)
        for locks in clients:
            await locks.aclose()


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


async def test_a_cluster_with_slots_moved_under_load(cluster, make_locks):
    client = RedisCluster(host="127.0.0.1", port=cluster.nodes[1].port, decode_responses=True)
    clients = [make_locks(client), make_locks(cluster.url)]
    for key in ("{a}", "}{", "a{}b", "{a}{b}"):
        await hand_off(*clients, key)
    leases = [await clients[1].acquire(f"still:{n}", ttl=100) for n in range(300)]
    assert all(len(leftovers(node)) > 50 for node in cluster.nodes)
    keys = [f"k{n}" for n in range(12)]
    async with Load().on(clients, keys) as load:
        for key in keys[:3]:
            slot = key_slot(clients[0]._space.layout.shard(key).encode())
            assert await asyncio.to_thread(cluster.move, slot, 0.005) > 5
            before = len(load.fences[key])
            await until(lambda key=key, before=before: len(load.fences[key]) > before + 3)
    assert (load.errors, max(load.overlaps.most.values())) == ([], 1)
    assert len(await names(make_locks(cluster.nodes[2].url), "still:*")) == 300
    assert all(await asyncio.gather(*(lease.release() for lease in leases)))
    await until(lambda: not any(map(leftovers, cluster.nodes)))


async def test_jobs_with_their_locks_on_a_cluster(cluster, make_app, make_locks, framework):
    locks, options = make_locks(RedisCluster.from_url(cluster.url)), {}
    if framework == "taskiq":
        from taskiq_redis import RedisStreamClusterBroker

        options["broker"] = RedisStreamClusterBroker(cluster.url, consumer_id="0", xread_block=200)
    app, overlaps, events = make_app(locks, **options), Overlaps(), Events(locks)

    @app.job(locks.unique(), locks.without_overlapping("{{{key}}}", backoff=600))
    async def job(key: int, n: int):
        await overlaps.visit(key, 0.02)

    await app.start_worker()
    handles = await asyncio.gather(*(app.send(job, n % 8, n) for n in range(80)))
    await asyncio.gather(*map(app.result, handles))
    assert max(overlaps.most.values()) == 1 and events.named("deferred")
    assert 80 < app.pickups < 240
    await app.close()
    await until(lambda: not any(map(leftovers, cluster.nodes)))


@own_server("unixsocket {folder}/redis.sock")
async def test_a_unix_socket(make_locks, locks, server):
    await hand_off(locks, make_locks(f"unix://{server.folder}/redis.sock"))


@pytest.mark.services
async def test_tls(make_locks, tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test "
    request += "-addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    files = (f"tls-cert-file {certificate}", f"tls-key-file {key}")
    with Server(f"tls-port {port}", "tls-auth-clients no", *files) as server:
        url = f"rediss://127.0.0.1:{port}"
        async with Locks(f"{url}?ssl_ca_certs={certificate}") as secure, Locks(server.url) as plain:
            await hand_off(plain, secure)
        async with Locks(url) as untrusting:
            with pytest.raises(LockUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
                await untrusting.inspect("k")


def documented_acl():
    text = (ROOT / "docs/operations.md").read_text()
    return re.search(r"ACL SETUSER (.*?)```", text, re.DOTALL)[1].split()


async def test_the_documented_acl_is_enough(make_app, make_locks, server, caplog):
    name, *rules = documented_acl()
    server.do("ACL", "SETUSER", name, "reset", *rules)
    server.do("ACL", "LOG", "RESET")
    url = f"redis://{name}:secret@127.0.0.1:{server.port}/1"
    first, second = make_locks(url), make_locks(url)
    await hand_off(first, second)
    app = make_app(first)

    @app.job(first.unique(), first.without_overlapping(ordered=True, ttl=0.6))
    async def job(n: int):
        await asyncio.sleep(0.3)

    handles = [await app.send(job, n) for n in range(3)]
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))
    for _ in range(70):  # enough to trim the receipts
        await first.acquire("k", ttl=10)
        assert await second.force_release("k")
    denied = {entry[entry.index("object") + 1] for entry in server.do("ACL", "LOG")}
    # redis-py announces its version, and does not mind being refused.
    assert denied <= {"client", "client|setinfo"} and not caplog.records


def test_uvloop(server):
    uvloop = pytest.importorskip("uvloop")
    first, second = Locks(server.url, ttl=1), Locks(server.url)

    async def main():
        await hand_off(first, second)
        for overdue in (-0.05, -0.1):  # uvloop gives another kind of handle for these
            first._space.loop_state().alarms.set(first._space.layout.shards[0], overdue)
        async with first.lock("k") as lease:
            await asyncio.sleep(1.3)
            assert not lease.lost

    uvloop.run(main())
    assert not first._space.loop_states and not leftovers(server)
