"""Throwaway Redis servers: one, a set under sentinels, or a cluster."""

import shutil
import tempfile
import time
from contextlib import ExitStack
from itertools import filterfalse
from pathlib import Path

import redis

from .install import find_server
from .processes import Process, free_port


def block_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {timeout} s")
        time.sleep(0.02)


class Server:
    """Each setting is a line of redis.conf, in which {port} and {folder} are filled in."""

    def __init__(self, *settings, sentinel=False):
        self.folder = Path(tempfile.mkdtemp(prefix="aiolocks-"))
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._flags = ["--sentinel"] if sentinel else []
        lines = ["bind 127.0.0.1", "port {port}", "dir {folder}", *settings]
        text = "\n".join(lines if sentinel else ['save ""', *lines])
        text = text.replace("{port}", str(self.port)).replace("{folder}", str(self.folder))
        (self.folder / "redis.conf").write_text(text + "\n")
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, protocol=2)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.client.close()
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, ready=("eady to accept", "now ready", "Sentinel ID")):
        if (binary := find_server()) is None:
            raise RuntimeError("no redis-server or valkey-server was found: run `make server`")
        self.process = Process(binary, self.folder / "redis.conf", *self._flags)
        self.process.wait_for(*ready)

    def kill(self):
        self.process.kill()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.kill()
        self.start()

    def do(self, *command):
        """The raw reply, which unlike the parsed one is the same in every redis-py."""
        connection = redis.Connection("127.0.0.1", self.port, decode_responses=True, protocol=2)
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()


class Sentinels(ExitStack):
    """A primary, a replica and three sentinels."""

    service = "main"

    def __init__(self):
        super().__init__()
        self.primary = self.enter_context(Server("repl-diskless-sync-delay 0"))
        self.replica = self.enter_context(Server(f"replicaof 127.0.0.1 {self.primary.port}"))
        block_until(lambda: self.replica.client.info()["master_link_status"] == "up")
        settings = (
            f"sentinel monitor {self.service} 127.0.0.1 {self.primary.port} 2",
            f"sentinel down-after-milliseconds {self.service} 1000",
            f"sentinel failover-timeout {self.service} 3000",
        )
        self.sentinels = [self.enter_context(Server(*settings, sentinel=True)) for _ in range(3)]
        self.addresses = [("127.0.0.1", each.port) for each in self.sentinels]
        for each in self.sentinels:
            block_until(lambda each=each: "slaves=1,sentinels=3" in each.do("INFO", "sentinel"))


class Cluster(ExitStack):
    """Three primaries with a third of the slots each."""

    def __init__(self):
        super().__init__()
        self.nodes = [self.enter_context(Server("cluster-enabled yes")) for _ in range(3)]
        self.url = self.nodes[0].url
        for index, node in enumerate(self.nodes):
            node.do("CLUSTER", "ADDSLOTS", *range(index * 16384 // 3, (index + 1) * 16384 // 3))
            node.do("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            node.do("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port)
        for node in self.nodes:
            block_until(lambda node=node: "cluster_state:ok" in node.do("CLUSTER", "INFO"))

    def move(self, slot, pause=0.0):
        """Moves a slot to the next node as redis-cli would, one key at a time."""
        ranges = self.nodes[0].do("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        index = [node.port for node in self.nodes].index(port)
        source, target = self.nodes[index], self.nodes[(index + 1) % 3]
        target_id = target.do("CLUSTER", "MYID")
        target.do("CLUSTER", "SETSLOT", slot, "IMPORTING", source.do("CLUSTER", "MYID"))
        source.do("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        moved = 0
        while keys := source.do("CLUSTER", "GETKEYSINSLOT", slot, 1):
            source.do("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 5000)
            moved += 1
            time.sleep(pause)
        for node in (target, source, self.nodes[(index + 2) % 3]):
            node.do("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        return moved


def leftovers(server, namespace="aiolocks"):
    """Keys under the namespace, other than the bookkeeping that belongs to no lock."""
    client = server.client

    def is_bookkeeping(name):
        kind = name.partition("}:")[2].removeprefix("rate:")
        # Both of these expire: a process's receipts, and the note that a copied message has run.
        if kind.startswith("receipts:") or (
            kind.startswith("running:") and client.get(name) == "finished"
        ):
            return client.ttl(name) != -1
        return kind == "counter"

    return sorted(filterfalse(is_bookkeeping, client.scan_iter(f"{namespace}:*", count=1000)))
