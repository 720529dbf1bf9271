"""Shows where a process hangs: the stack of every thread and of every asyncio task."""

import asyncio
import faulthandler
import gc
import inspect
import os
import signal
import threading

# Ignored by default, so it can be sent to a whole process group.
DUMP_SIGNAL = signal.SIGURG


def dump(why, fd=2):
    os.write(fd, f"\n=== {why} (process {os.getpid()}) ===\n".encode())
    faulthandler.dump_traceback(fd)
    # `all_tasks` would need each loop, and a stopped loop's tasks matter too.
    for task in gc.get_objects():
        if issubclass(type(task), asyncio.Task) and not task.done():
            os.write(fd, "".join([f"Task {task.get_name()}:\n", *_awaits(task)]).encode())


def _awaits(task):
    """`Task.print_stack` shows only the outermost coroutine."""
    step = task.get_coro()
    while step is not None:
        if inspect.iscoroutine(step):
            frame, step = step.cr_frame, step.cr_await
        elif inspect.isasyncgen(step):
            frame, step = step.ag_frame, step.ag_await
        else:  # one step of an async generator, such as a fixture, has no public way to it
            frame, step = None, next(filter(inspect.isasyncgen, gc.get_referents(step)), None)
        if frame:
            code = frame.f_code
            yield f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n'


def dump_on_signal():
    signal.signal(DUMP_SIGNAL, lambda *_: dump("asked for stacks"))
    # This one also works while the main thread is stuck outside Python.
    faulthandler.register(DUMP_SIGNAL, chain=True)


class Watchdog:
    """Unless it is stopped, it dumps after `seconds`, and ends the process `grace` later."""

    def __init__(self, what, seconds, grace, fd):
        self._timer = threading.Timer(seconds, self._bark, (what, seconds, grace, fd))
        self._timer.daemon = True
        self._timer.start()
        # For when no Python thread can run, as late in the interpreter's exit.
        faulthandler.dump_traceback_later(seconds + grace, exit=True, file=fd)

    def stop(self):
        self._timer.cancel()
        self._timer.join()
        faulthandler.cancel_dump_traceback_later()

    def _bark(self, what, seconds, grace, fd):
        dump(f"{what} has not ended after {seconds:g} s", fd)
        # Again, because pytest cancels it when a test fails.
        faulthandler.dump_traceback_later(grace, exit=True, file=fd)
