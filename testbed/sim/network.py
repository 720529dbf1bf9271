"""A simulated Redis, and each process's route to it.

`later(seconds, function, *arguments)` is a World's, or the `call_later` of a loop on virtual time.
"""

import asyncio
from copy import deepcopy

from redis.asyncio import Redis
from redis.exceptions import ConnectionError as RedisConnectionError

from aiolocks import clock
from aiolocks.testing.connection import Connection
from aiolocks.testing.keyspace import Keyspace
from aiolocks.testing.server import Server


class Node:
    """A server that can stop, and come back with all, some or none of its data."""

    def __init__(self, host):
        self.host, self.routes, self.is_up = host, [], True
        self.clock_error = 0.0
        self.server = Server(lambda: clock.time() + self.clock_error)

    def snapshot(self):
        return deepcopy(self.server.keyspace)

    def stop(self):
        self.is_up = False
        for route in self.routes:
            route.cut()

    def start(self, keyspace=None):
        """With no `keyspace` it has lost nothing."""
        self.is_up = True
        self.server.scripts.clear()
        self.server.keyspace = keyspace or self.server.keyspace

    def start_empty(self):
        self.start(Keyspace())


class Route:
    """It has the controls of `testbed.proxy.Proxy`. `latency(sender)` is the time of one way."""

    def __init__(self, node, later, latency=lambda _: 0.0001):
        self.node, self.later, self.latency = node, later, latency
        self.delay = 0.0  # added to every reply
        self.down = False  # new connections are refused
        self.silent = False  # everything is swallowed
        self.loses_notices = False
        self.replies_dropped = 0
        self.traps = []  # (text, what to call once the server has run a request that contains it)
        self.connections = {}  # a set with an order
        node.routes.append(self)

    def pool(self):
        return RoutedConnection.pool(self, self.node.host)

    def client(self):
        """What `Locks` takes."""
        return Redis(connection_pool=self.pool())

    def cut(self):
        for connection in list(self.connections):
            connection.sever()

    def go_down(self):
        self.down = True
        self.cut()

    def come_back(self):
        if self.silent:
            self.cut()  # streams with a hole in them are of no use
        self.down = self.silent = False

    def drop_reply_to(self, text):
        """The next request that contains `text` reaches the server, and its reply is lost."""

        def drop(connection):
            self.replies_dropped += 1
            connection.sever()

        self.traps.append((text, drop))


class RoutedConnection(Connection):
    def __init__(self, *, server, **settings):
        super().__init__(server=server.node.server, **settings)
        self._route = server
        self._last_arrival = {"request": 0.0, "reply": 0.0}

    async def connect(self):
        if self.session is not None:
            return
        route, self._sender = self._route, asyncio.current_task().get_coro().__qualname__
        await asyncio.sleep(2 * route.latency(self._sender))
        if route.down or not route.node.is_up:
            raise RedisConnectionError(f"Error 111 connecting to {self.host}. Connection refused.")
        await super().connect()
        session = self.session
        session.send = lambda reply: self._reply(session, reply)
        route.connections[self] = None

    async def disconnect(self, *args, **kwargs):
        """What it has sent still reaches the server, perhaps after what a new connection sends."""
        self._route.connections.pop(self, None)
        await super().disconnect()

    def sever(self):
        """What is on its way is lost, in both directions."""
        self._route.connections.pop(self, None)
        if self.session is not None:
            self.session.send = None
        self.close()

    async def transmit(self, session, commands):
        if not self._route.silent:
            self._travel("request", 0, self._serve, session, commands)

    def _serve(self, session, commands):
        route = self._route
        for words in commands:
            if session.send is None or not route.node.is_up:
                return
            self.server.serve(session, words)
            for trap in route.traps:
                if words[0] != "SCRIPT" and any(trap[0] in word for word in words):
                    route.traps.remove(trap)
                    trap[1](self)
                    break
        if session is not self.session:
            self.server.hang_up(session)

    def _reply(self, session, reply):
        route = self._route
        is_notice = type(reply) is list and reply[:1] == ["message"]
        if not (route.silent or (is_notice and route.loses_notices)):
            self._travel("reply", route.delay, self._arrive, session, reply)

    def _arrive(self, session, reply):
        if session is self.session:
            self.receive(reply)

    def _travel(self, way, delay, *call):
        """Nothing passes what was sent before it."""
        now, latency = clock.monotonic(), self._route.latency(self._sender)
        arrival = max(now + latency + delay, self._last_arrival[way] + 1e-6)
        self._last_arrival[way] = arrival
        self._route.later(arrival - now, *call)
