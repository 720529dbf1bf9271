import asyncio
import inspect
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps

from arq import ArqRedis, Retry, func
from arq.connections import RedisSettings
from arq.jobs import Job
from arq.worker import Worker

from aiolocks.integrations.arq import Dispatcher, LockMiddleware

from ..processes import Process

_ctx = ContextVar("ctx")


class App:
    name = "arq"
    ready = "redis_version="

    def __init__(self, url, locks, *, slots=10, middleware=True, queue="arq:queue", **settings):
        """`url` may be a route to a simulated server."""
        self.url, self.locks, self.slots, self.queue = url, locks, slots, queue
        self.settings, self.middleware = settings, middleware
        self.functions, self.workers, self.pickups = [], [], 0
        self.on_pickup = lambda: None
        self.pool = ArqRedis.from_url(url) if type(url) is str else ArqRedis(url.pool())
        self.pool.default_queue_name = queue
        self.pool.job_serializer = settings.get("job_serializer")
        self.pool.job_deserializer = settings.get("job_deserializer")
        self.dispatcher = Dispatcher(self.pool, locks)

    def job(self, *decorators, tries=1, timeout=None):
        def register(body):
            @wraps(body)
            async def job(ctx, *args, **kwargs):
                _ctx.set(ctx)
                return await body(*args, **kwargs)

            own = inspect.signature(body)
            ctx = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_ONLY)
            job.__signature__ = own.replace(parameters=[ctx, *own.parameters.values()])
            for decorator in reversed(decorators):
                job = decorator(job)
            self.functions.append(func(job, name=body.__name__, max_tries=tries, timeout=timeout))
            self.dispatcher = Dispatcher(self.pool, self.locks, functions=self.functions)
            return job

        return register

    async def send(self, job, *args, **kwargs):
        return await self.dispatcher.enqueue_job(job.__name__, *args, **kwargs)

    async def send_later(self, delay, job, *args):
        return await self.send(job, *args, _defer_by=delay)

    async def send_as(self, job_id, job, *args, delay=0):
        return await self.send(job, *args, _job_id=job_id, _defer_by=delay or None)

    async def failure_of(self, job_id):
        info = await Job(job_id, self.pool, self.queue).result_info()
        return info.result if info and not info.success else None

    async def send_around(self, job, *args):
        return await self.pool.enqueue_job(job.__name__, *args)

    def call(self, job, *args, **kwargs):
        return job({}, *args, **kwargs)

    def id_of(self, handle):
        return handle and handle.job_id

    async def result(self, handle, timeout=20):
        return await handle.result(timeout, poll_delay=0.01)

    @property
    def attempt(self):
        return _ctx.get()["job_try"]

    @property
    def job_id(self):
        return _ctx.get()["job_id"]

    def retry(self):
        return Retry()

    async def come_back_later(self):
        raise Retry(defer=3)

    def intercept_sends(self, instead):
        """`instead(send)` is awaited in place of each write to the queue."""
        outbox = self.dispatcher._outbox
        outbox.send = lambda job: instead(lambda: type(outbox).send(outbox, job))

    def entry(self, **overrides):
        async def on_job_start(ctx):
            self.pickups += 1
            self.on_pickup()

        settings = {
            "functions": self.functions,
            "queue_name": self.queue,
            "max_jobs": self.slots,
            "on_job_start": on_job_start,
            **self.settings,
            **overrides,
        }
        if type(self.url) is str:
            settings.setdefault("redis_settings", RedisSettings.from_dsn(self.url))
        else:
            settings.setdefault("redis_pool", ArqRedis(self.url.pool()))
        return LockMiddleware(self.locks)(settings) if self.middleware else settings

    async def start_worker(self, **overrides):
        settings = self.entry(**{"poll_delay": 0.02, **overrides})
        worker = Worker(**settings, handle_signals=False)
        worker.running = asyncio.create_task(worker.async_run())
        self.workers.append(worker)
        return worker

    async def stop_workers(self):
        while self.workers:
            worker = self.workers.pop()
            # ARQ itself stumbles over a cancellation outside the job's body.
            worker.allow_pick_jobs = False
            while worker.pool is None or any(
                not task.done() and job not in worker.job_tasks
                for job, task in worker.tasks.items()
            ):
                if worker.running.done():
                    break
                await asyncio.sleep(0.002)
            with suppress(asyncio.CancelledError):
                await worker.close()
            with suppress(asyncio.CancelledError):
                await worker.running

    def stock_worker(self, module, env):
        return Process(sys.executable, "-m", "arq", f"{module}.entry", env=env)

    async def start(self):
        pass

    async def close(self):
        await self.stop_workers()
        await self.pool.connection_pool.disconnect()
