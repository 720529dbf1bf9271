"""Virtual time, and an event loop for each simulated process. Only one runs at a time."""

import asyncio
import heapq
from collections import deque
from contextlib import suppress
from contextvars import Context, copy_context
from itertools import count

EPOCH = 1_800_000_000  # the wall clock at the start
MOST_PASSES = 400_000  # of all loops in one run. The largest that came to rest took 240,000.


class Restless(Exception):
    """The processes keep each other busy without end."""


class Callback:
    __slots__ = ("arguments", "context", "function", "loop")

    def __init__(self, loop, function, arguments, context):
        self.loop, self.function, self.arguments, self.context = loop, function, arguments, context

    def cancel(self):
        self.function = self.arguments = self.context = None

    def cancelled(self):
        return self.function is None


class World:
    def __init__(self):
        self.now = 0.0
        self.horizon = 0.0  # until when nothing will go wrong, if the run is in a lull
        self.serials, self.passes = count(), 0
        self.runnable = deque()
        self._timers = []

    def time(self):
        return EPOCH + self.now

    def lull(self):
        return max(self.horizon - self.now, 0)

    def later(self, seconds, function, *arguments):
        """For what happens outside the processes, as in the network."""
        return self.schedule(self.now + seconds, Callback(None, function, arguments, None))

    def schedule(self, when, callback):
        heapq.heappush(self._timers, (when, next(self.serials), callback))
        return callback

    def run(self, until, is_over=lambda: False):
        timers = self._timers
        while True:
            while self.runnable:
                self.runnable.popleft().run_a_pass()
                self.passes += 1
                if self.passes > MOST_PASSES:
                    raise Restless
            if not timers or timers[0][0] > until:
                self.now = max(self.now, until)
                return
            if timers[0][0] > self.now:
                if is_over():
                    return
                self.now = timers[0][0]
            while timers and timers[0][0] <= self.now:
                callback = heapq.heappop(timers)[2]
                if callback.function is None:
                    continue
                if callback.loop is None:
                    callback.function(*callback.arguments)
                else:
                    callback.loop.enqueue(callback)


class Task(asyncio.Task):
    """A set of ordinary tasks is in the order of their addresses, which differs from run to run."""

    def __init__(self, coroutine, *, loop, **options):
        self._serial = next(loop.world.serials)
        super().__init__(coroutine, loop=loop, **options)
        loop.tasks.append(self)

    def __hash__(self):
        return self._serial


class Loop(asyncio.AbstractEventLoop):
    """It is "running", "frozen" or "dead". A dead one runs nothing more, not even a `finally`."""

    def __init__(self, world, on_error):
        self.world, self.state = world, "running"
        self.tasks = []
        self._on_error = on_error
        self._ready = []

    def freeze(self):
        self.state = "frozen" if self.state == "running" else self.state

    def thaw(self):
        if self.state == "frozen":
            self.state = "running"
            self.world.runnable.append(self)

    def kill(self):
        self.state = "dead"

    def dispose(self):
        """Unwinds the tasks now, or the collector would, in the middle of some other test."""
        self.kill()
        for task in self.tasks:
            task._log_destroy_pending = False
            while not task.done() and getattr(task.get_coro(), "cr_frame", None):
                with suppress(BaseException):  # a `finally` that awaits has no loop to run on
                    task.get_coro().close()

    def enqueue(self, callback):
        if not self._ready:
            self.world.runnable.append(self)
        self._ready.append(callback)
        return callback

    def run_a_pass(self):
        if self.state != "running":
            return
        ready, self._ready = self._ready, []
        asyncio._set_running_loop(self)
        try:
            for each in ready:
                if each.function is not None and self.state != "dead":
                    try:
                        each.context.run(each.function, *each.arguments)
                    except Exception as error:
                        self._on_error({"message": "a callback raised", "exception": error})
        finally:
            asyncio._set_running_loop(None)

    def spawn(self, coroutine):
        """Starts a task from outside the process."""
        self.call_soon(self.create_task, coroutine, context=Context())

    # What asyncio needs

    def time(self):
        return self.world.now

    def call_soon(self, function, *arguments, context=None):
        context = copy_context() if context is None else context
        return self.enqueue(Callback(self, function, arguments, context))

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *arguments, context=None):
        context = copy_context() if context is None else context
        return self.world.schedule(when, Callback(self, function, arguments, context))

    def call_later(self, seconds, function, *arguments, context=None):
        return self.call_at(self.world.now + seconds, function, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return Task(coroutine, loop=self, **options)

    def get_task_factory(self):
        return None

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self._on_error(context)
