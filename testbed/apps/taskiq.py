import asyncio
import logging
import sys
from contextvars import ContextVar

from taskiq import AsyncTaskiqTask, Context, SimpleRetryMiddleware, TaskiqMiddleware
from taskiq.receiver import Receiver
from taskiq_redis import ListQueueBroker, RedisAsyncResultBackend, RedisStreamBroker

from aiolocks import LockLost
from aiolocks.integrations.taskiq import LockMiddleware

from ..processes import Process

_message = ContextVar("message")


class TryAgain(Exception):
    pass


class _Watch(TaskiqMiddleware):
    def pre_execute(self, message):
        _message.set(message)
        return message


def make_broker(kind, url, queue, **options):
    if kind == "list":
        return ListQueueBroker(url, queue_name=queue, socket_timeout=None)
    return RedisStreamBroker(url, queue_name=queue, consumer_id="0", xread_block=200, **options)


class App:
    name = "taskiq"
    ready = "Listening started"

    def __init__(
        self,
        url,
        locks,
        *,
        slots=100,
        middleware=True,
        queue="taskiq",
        broker="stream",
        park=None,
        middlewares=None,
        results=None,
        flags=(),
        **options,
    ):
        self.url, self.locks, self.slots, self.flags = url, locks, slots, flags
        self.workers, self.pickups = [], 0
        self.on_pickup = lambda: None
        self.broker = make_broker(broker, url, queue, **options) if type(broker) is str else broker
        self.broker.with_result_backend(results or RedisAsyncResultBackend(url))
        self._kick, self._instead = self.broker.kick, None
        self.broker.kick = self._intercepted_kick
        if middlewares is None:
            retry = SimpleRetryMiddleware(types_of_exceptions=[TryAgain, LockLost])
            middlewares = [retry, LockMiddleware(locks, park=park)] if middleware else [retry]
        self.broker.add_middlewares(*middlewares, _Watch())
        self._find_task = self.broker.find_task
        self.broker.find_task = self._counted_find_task

    def job(self, *decorators, tries=1, **labels):
        def register(body):
            name = body.__name__
            for decorator in reversed(decorators):
                body = decorator(body)
            retries = {"retry_on_error": True, "max_retries": tries} if tries > 1 else {}
            return self.broker.register_task(body, name, **retries, **labels)

        return register

    async def send(self, job, *args, **kwargs):
        return await job.kiq(*args, **kwargs)

    async def send_later(self, delay, job, *args):
        """Redis brokers ignore the label, and deliver at once."""
        return await job.kicker().with_labels(delay=delay).kiq(*args)

    async def send_as(self, job_id, job, *args, delay=0):
        labels = {"delay": delay} if delay else {}
        return await job.kicker().with_task_id(job_id).with_labels(**labels).kiq(*args)

    def handle(self, job_id):
        return AsyncTaskiqTask(job_id, self.broker.result_backend)

    async def failure_of(self, job_id):
        handle = self.handle(job_id)
        return (await handle.get_result()).error if await handle.is_ready() else None

    async def send_around(self, job, *args):
        message = job.kicker()._prepare_message(*args)
        await self._kick(self.broker.formatter.dumps(message))
        return self.handle(message.task_id)

    def call(self, job, *args, **kwargs):
        return job(*args, **kwargs)

    def id_of(self, handle):
        return handle.task_id

    async def result(self, handle, timeout=20):
        return (await handle.wait_result(0.01, timeout)).raise_for_error().return_value

    @property
    def attempt(self):
        return int(_message.get().labels.get("_retries", 0)) + 1

    @property
    def job_id(self):
        return _message.get().task_id

    def retry(self):
        return TryAgain()

    async def come_back_later(self):
        await Context(_message.get(), self.broker).requeue()

    def intercept_sends(self, instead):
        """`instead(send)` is awaited in place of each write to the queue."""
        self._instead = instead

    def _intercepted_kick(self, message):
        return self._instead(lambda: self._kick(message)) if self._instead else self._kick(message)

    def _counted_find_task(self, name):
        # The receiver's look-up is the one step that blocked deliveries share with the others.
        if sys._getframe(1).f_code is Receiver.callback.__code__:
            self.pickups += 1
            self.on_pickup()
        return self._find_task(name)

    def entry(self):
        # Taskiq forgets to in a forkserver's child.
        logging.basicConfig(level=logging.INFO, format="[%(asctime)s][%(name)s] %(message)s")
        return self.broker

    async def start_worker(self, **options):
        self.broker.is_worker_process = True
        await self.broker.startup()
        receiver = Receiver(self.broker, max_async_tasks=self.slots, run_startup=False, **options)
        stop = asyncio.Event()
        self.workers.append((stop, asyncio.create_task(receiver.listen(stop))))

    async def stop_workers(self):
        while self.workers:
            stop, running = self.workers.pop()
            stop.set()
            async with asyncio.timeout(20):
                await running

    def stock_worker(self, module, env):
        options = ("--workers", 1, "--max-async-tasks", self.slots, *self.flags)
        return Process(
            sys.executable, "-m", "taskiq", "worker", f"{module}:entry", *options, env=env
        )

    async def start(self):
        await self.broker.startup()

    async def close(self):
        await self.stop_workers()
        await self.broker.shutdown()
