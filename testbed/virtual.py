"""An event loop whose time jumps to its next timer whenever it has nothing to do."""

import asyncio
import selectors
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from unittest import mock

from aiolocks.testing.virtual import replacing_the_clock

from .apps import FRAMEWORKS

EPOCH = 1_800_000_000  # the wall clock at the start
LONGEST_RUN = 1000  # heartbeats go on for ever, so a run that hangs is never idle


class _Selector(selectors.DefaultSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop, self._give_up_at = loop, LONGEST_RUN

    def select(self, timeout=None):
        loop = self._loop
        if timeout != 0 and (timeout is None or loop.in_threads):
            return super().select(None)
        loop.now += timeout
        if loop.now > self._give_up_at:
            self._give_up_at = loop.now + LONGEST_RUN  # for the clean-up
            raise RuntimeError(f"still waiting after {LONGEST_RUN} s of virtual time")
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Code takes no time on it, even in its executor. It does not wait for sockets."""

    def __init__(self):
        self.now, self.in_threads = 0.0, set()
        super().__init__(_Selector(self))

    def time(self):
        return self.now

    def run_in_executor(self, *arguments):
        self.in_threads.add(work := super().run_in_executor(*arguments))
        work.add_done_callback(self.in_threads.discard)
        return work

    async def shutdown_default_executor(self, timeout=None):
        await super().shutdown_default_executor()  # a limit would be over at once


@contextmanager
def virtual_time():
    """A new loop, whose time is also that of the library, the frameworks and `time.monotonic`.

    `time.sleep` on its thread blocks it for that long.
    """
    loop, thread, really_sleep = VirtualLoop(), threading.current_thread(), time.sleep

    def wall():
        return EPOCH + loop.now

    def sleep(seconds):
        if threading.current_thread() is thread:
            loop.now += seconds
        else:
            really_sleep(seconds)

    class Datetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(wall(), tz)

    frameworks = {"arq": {"arq.worker.datetime": Datetime}, "taskiq": {"taskiq.task.time": wall}}
    with ExitStack() as stack:
        stack.callback(loop.close)
        for patches in (
            *map(frameworks.get, FRAMEWORKS),
            {"time.monotonic": loop.time, "time.sleep": sleep},
        ):
            for name, replacement in patches.items():
                stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(replacing_the_clock(monotonic=loop.time, time=wall))
        yield loop
