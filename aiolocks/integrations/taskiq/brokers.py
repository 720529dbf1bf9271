"""What can be told about a broker without importing its package."""

import inspect
from typing import Any
from urllib.parse import urlsplit

from taskiq import AsyncBroker, InMemoryBroker

from ...leases.space import LockSpace
from ...store.servers import Endpoint

_LOOPBACK = ("localhost:", "[::1]:", "::1:")


def refuse_broadcast(broker: AsyncBroker) -> None:
    names = {kind.__name__ for kind in type(broker).__mro__}
    broadcasts = names & {"PubSubBroker", "PubSubSentinelBroker", "ZeroMQBroker"}
    if broadcasts or ("NatsBroker" in names and not getattr(broker, "queue", None)):
        raise TypeError(
            f"{type(broker).__name__} broadcasts each message to every worker, so locks would only "
            "make them all run it in turn: use a broker that queues"
        )


class BrokerFacts:
    """Read when the middleware is added: starting a broker changes some of its attributes."""

    def __init__(self, broker: AsyncBroker, space: LockSpace) -> None:
        self._broker = broker
        self._space = space
        self._address, self._database = _location(broker)
        packages = {kind.__module__.partition(".")[0] for kind in type(broker).__mro__}
        in_memory = isinstance(broker, InMemoryBroker)
        self.can_delay = not (in_memory or packages & {"taskiq_redis", "taskiq_nats"})
        # Only the type of its messages tells whether a broker waits for acknowledgements.
        yields = str(inspect.signature(broker.listen).return_annotation)
        forgets = "bytes" in yields and "AckableMessage" not in yields
        self.redelivers_after = 0 if forgets else getattr(broker, "idle_timeout", 600_000) / 1000

    @property
    def on_lock_server(self) -> bool:
        return _normal(self._address) in map(_normal, self._space.servers.addresses)

    def queue_name(self) -> str:
        """Equal for brokers that receive the same messages, so their parked ones stay together."""
        broker = self._broker
        listed = {each.name for each in getattr(broker, "_task_queues", ())}
        listed.update(getattr(broker, "additional_streams", ()))
        attributes = ("queue_name", "consumer_group_name", "subject", "queue", "durable")
        named = [value for name in attributes if isinstance(value := getattr(broker, name, 0), str)]
        server = "" if self.on_lock_server else self._address
        return "/".join([f"taskiq:{server}", self._database, *named, *sorted(listed)])

    async def parking_is_safe(self) -> bool:
        """Whether a message is at least as safe in the locks' Redis as in the broker."""
        if self.on_lock_server:
            return True
        servers = await self._space.loop_state().store.describe_servers()
        return all(server.keeps_messages for server in servers)


def _location(broker: Any) -> tuple[str, str]:
    if hasattr(broker, "master_name"):
        return f"sentinel:{broker.master_name}", str(broker.sentinel.connection_kwargs.get("db", 0))
    if hasattr(broker, "connection_pool"):
        settings = broker.connection_pool.connection_kwargs
        return Endpoint(None, settings).address, str(settings.get("db") or 0)
    if hasattr(getattr(broker, "redis", None), "nodes_manager"):
        return next(iter(broker.redis.nodes_manager.startup_nodes)), "0"
    if isinstance(url := getattr(broker, "url", None), str):
        parts = urlsplit(url)
        return parts.netloc.rpartition("@")[2], parts.path.strip("/")
    return type(broker).__name__, ""


def _normal(address: str) -> str:
    is_loopback = address.startswith(_LOOPBACK)
    return f"127.0.0.1:{address.rpartition(':')[2]}" if is_loopback else address
