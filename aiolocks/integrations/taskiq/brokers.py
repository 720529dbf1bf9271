"""What can be told about a broker without importing its package."""

import inspect
from annotationlib import Format
from typing import Any
from urllib.parse import urlsplit

from taskiq import AsyncBroker, InMemoryBroker

from ...leases.space import LockSpace
from ...store.endpoint import Endpoint

_LOOPBACK = ("localhost:", "[::1]:", "::1:")
_AMQP_CONSUMER_TIMEOUT = 1800.0
_JETSTREAM_ACK_WAIT = 30.0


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
        packages = {kind.__module__.partition(".")[0] for kind in type(broker).__mro__}
        self._family = next(iter(packages & {"taskiq_redis", "taskiq_aio_pika", "taskiq_nats"}), "")
        self._address, self._database = _location(broker, self._family)
        self.can_delay = not isinstance(broker, InMemoryBroker) and (
            self._family not in ("taskiq_redis", "taskiq_nats")
        )

    @property
    def redelivers_after(self) -> float | None:
        """None if it never does, and 0 if we cannot tell when."""
        broker: Any = self._broker
        # Only the type of its messages tells whether a broker waits for acknowledgements.
        listen = inspect.signature(type(broker).listen, annotation_format=Format.FORWARDREF)
        yields = str(listen.return_annotation)
        if "bytes" in yields and "AckableMessage" not in yields:
            return None
        if self._family == "taskiq_redis":
            return float(getattr(broker, "idle_timeout", 0)) / 1000
        if self._family == "taskiq_nats":
            ack_wait = getattr(getattr(broker, "consumer_config", None), "ack_wait", None)
            return float(ack_wait or _JETSTREAM_ACK_WAIT)
        return _AMQP_CONSUMER_TIMEOUT if self._family else 0.0

    @property
    def on_lock_server(self) -> bool:
        addresses = map(_normal, self._space.servers.addresses)
        return self._family == "taskiq_redis" and _normal(self._address) in addresses

    def queue_name(self) -> str | None:
        """Equal for brokers that receive the same messages. None if that is not certain."""
        return "/".join([self._main_name(), *sorted(self._sources())]) if self._family else None

    def covers(self, queue: str) -> bool:
        """Whether that is the name of this broker from when it had fewer streams or queues."""
        main = self._main_name()
        if not self._family or not f"{queue}/".startswith(f"{main}/"):
            return False
        rest = f"{queue[len(main) :]}/"
        for source in sorted(self._sources()):
            rest = rest.removeprefix(f"/{source}") if rest.startswith(f"/{source}/") else rest
        # RabbitMQ has no main queue: a name with none listed is that of the default one.
        return rest == "/" and (queue != main or self._family != "taskiq_aio_pika")

    async def parking_is_safe(self) -> bool:
        """Whether a message is at least as safe in the locks' Redis as in the broker."""
        if self.on_lock_server:
            return True
        servers = await self._space.loop_state().store.describe_servers()
        return all(server.keeps_messages for server in servers)

    def _main_name(self) -> str:
        attributes = (
            "queue_name",
            "consumer_group_name",
            "stream_name",
            "subject",
            "queue",
            "durable",
        )
        values = [getattr(self._broker, name, None) for name in attributes]
        config = getattr(self._broker, "consumer_config", None)
        # A broker that has started has filled in a config of its own, under one of these names.
        if (durable := getattr(config, "durable_name", None)) not in (*values, "taskiq_consumer"):
            values.append(durable)
        server = "" if self.on_lock_server else self._address
        named = [value for value in values if isinstance(value, str)]
        return "/".join([f"taskiq:{server}", self._database, *named])

    def _sources(self) -> set[str]:
        queues = {each.name for each in getattr(self._broker, "_task_queues", ())}
        return queues | set(getattr(self._broker, "additional_streams", ()))


def _location(broker: Any, family: str) -> tuple[str, str]:
    if family == "taskiq_nats":
        urls = [broker.servers] if isinstance(broker.servers, str) else broker.servers
        return ",".join(sorted(url.rpartition("@")[2].rpartition("//")[2] for url in urls)), ""
    if family == "taskiq_aio_pika":
        return _amqp_location(broker)
    if not family:
        return "", ""
    if hasattr(broker, "master_name"):
        return f"sentinel:{broker.master_name}", str(broker.sentinel.connection_kwargs.get("db", 0))
    if hasattr(broker, "connection_pool"):
        settings = broker.connection_pool.connection_kwargs
        return Endpoint(None, settings).address, str(settings.get("db") or 0)
    return next(iter(broker.redis.nodes_manager.startup_nodes)), "0"


def _amqp_location(broker: Any) -> tuple[str, str]:
    if broker.url is not None:
        parts = urlsplit(str(broker.url))
        return parts.netloc.rpartition("@")[2], parts.path.strip("/")
    given = broker._conn_kwargs
    if not given.keys() & {"host", "port", "virtualhost"}:
        return type(broker).__name__, ""  # the client's default server
    address = f"{given.get('host', 'localhost')}:{given.get('port', 5672)}"
    return address, given.get("virtualhost", "").strip("/")


def _normal(address: str) -> str:
    is_loopback = address.startswith(_LOOPBACK)
    return f"127.0.0.1:{address.rpartition(':')[2]}" if is_loopback else address
