"""What stands in for a server, a proxy and a broker in a test on virtual time."""

from .apps import app_class
from .in_memory import InMemory
from .sim.network import Node, Route

HOP = 0.0001  # one way, between a process and a server


class _Connections(dict):
    made = 0

    def __setitem__(self, connection, value):
        self.made += 1
        super().__setitem__(connection, value)


class Link(Route):
    """It is its own `url`, so that a test is written the same for it and for a real proxy."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.url, self.connections = self, _Connections()

    @property
    def connections_made(self):
        return self.connections.made


class SimulatedServer(InMemory):
    def __init__(self, loop):
        self.node, self._later = Node("simulated"), loop.call_later
        super().__init__(self.node.server)
        self.url, self._queues, self.script_calls = self.proxy(), {}, 0
        self._run_script, self.server.EVALSHA = self.server.EVALSHA, self._counted

    def _counted(self, *words):
        self.script_calls += 1
        return self._run_script(*words)

    def proxy(self):
        return Link(self.node, self._later, lambda _: HOP)

    def app(self, framework, url, locks, **options):
        if framework == "taskiq":
            from taskiq_redis import RedisAsyncResultBackend

            options["results"] = RedisAsyncResultBackend("redis://simulated")
            options["results"].redis_pool = url.pool()
            options["results"].redis_pool.max_connections = 10**6  # its own pool would wait
            if "broker" not in options:
                options["broker"] = self.broker(options.get("queue", "taskiq"))
        return app_class(framework)(url, locks, **options)

    def broker(self, name="taskiq", ack_wait=None):
        """It passes for RabbitMQ or, with an `ack_wait`, for JetStream."""
        from .sim.broker import Queue

        broker = self._queues.setdefault(name, Queue(self._later, ack_wait)).broker(lambda: HOP)
        broker.queue_name = name
        return broker
