"""A simulated message broker, and the Taskiq broker that speaks to it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from functools import partial
from types import SimpleNamespace

from taskiq import AckableMessage, AsyncBroker


class Queue:
    """It delivers a message again when its consumer's connection ends, as RabbitMQ does, or with
    an `ack_wait` when that has passed, as JetStream does. `later` is as for a Route."""

    def __init__(self, later, ack_wait=None):
        self.later, self.ack_wait = later, ack_wait
        self.ready = deque()
        self.unacknowledged = {}  # message -> the connection that it was delivered on
        self._wakers = []

    def broker(self, latency=lambda: 0.0001):
        return (LikeJetStream if self.ack_wait else LikeRabbitMQ)(self, latency)

    def publish(self, message):
        self.ready.append(message)
        self.wake()

    def wake(self):
        wakers, self._wakers = self._wakers, []
        for waker in wakers:
            if not waker.done():
                waker.set_result(None)

    def news(self):
        self._wakers.append(waker := asyncio.get_running_loop().create_future())
        return waker

    def take(self, connection):
        self.unacknowledged[message := self.ready.popleft()] = connection
        if self.ack_wait:
            self.later(self.ack_wait, self._put_back, message)
        return message

    def acknowledge(self, message):
        if self.unacknowledged.pop(message, None) is None and message in self.ready:
            self.ready.remove(message)

    def hang_up(self, connection):
        for message, its_connection in reversed(list(self.unacknowledged.items())):
            if its_connection is connection and not self.ack_wait:
                self._put_back(message)

    def _put_back(self, message):
        if self.unacknowledged.pop(message, None) is not None:
            self.ready.appendleft(message)
            self.wake()


class Message:
    def __init__(self, sent):
        self.job_id, self.data = sent.task_id, sent.message


class Broker(AsyncBroker):
    def __init__(self, queue, latency):
        super().__init__()
        self.server, self.latency = queue, latency
        self.connection = object()  # None while it is cut off

    def go_down(self):
        connection, self.connection = self.connection, None
        self.server.hang_up(connection)

    def come_back(self):
        self.connection = self.connection or object()
        self.server.wake()

    async def kick(self, message):
        delay = 0 if self.server.ack_wait else float(message.labels.get("delay") or 0)
        publish = partial(self.server.later, delay, self.server.publish, Message(message))
        await self._request(self.connection, publish)

    async def listen(self) -> AsyncGenerator[AckableMessage]:
        server = self.server
        while True:
            await asyncio.sleep(2 * self.latency())
            while not (server.ready and self.connection):
                await server.news()
            message = server.take(self.connection)
            ack = partial(self._request, self.connection, partial(server.acknowledge, message))
            yield AckableMessage(data=message.data, ack=ack)

    async def shutdown(self):
        await super().shutdown()
        self.go_down()

    async def _request(self, connection, work):
        for step in (work, lambda: None):
            await asyncio.sleep(self.latency())
            if connection is None or connection is not self.connection:
                raise ConnectionError("the connection to the broker was cut")
            step()


# The integration knows a broker by the package that it comes from.


class LikeRabbitMQ(Broker):
    __module__ = "taskiq_aio_pika"
    url = "amqp://broker"


class LikeJetStream(Broker):
    __module__ = "taskiq_nats"
    servers = "nats://broker"

    @property
    def consumer_config(self):
        return SimpleNamespace(ack_wait=self.server.ack_wait)
