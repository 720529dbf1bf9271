"""Every reach into Taskiq's receiver. `check` refuses a version in which one of them would miss."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from taskiq import (
    AckableMessage,
    AsyncBroker,
    InMemoryBroker,
    TaskiqMessage,
    TaskiqMiddleware,
    TaskiqResult,
)
from taskiq.receiver import Receiver
from taskiq.utils import maybe_awaitable

from ... import frameworks

Message = bytes | AckableMessage
Callback = Callable[..., Awaitable[None]]

_REFUSES = "_aiolocks_refuses"


class Vanish(asyncio.CancelledError):
    """Raised from the first `pre_execute`, it ends a delivery without a trace.

    No other hook runs, nothing is logged, stored or acknowledged, and the slot is freed.
    """


def check() -> None:
    callback, run_task = _names_in(Receiver, "callback"), _names_in(Receiver, "run_task")
    found = {
        "`message` in Receiver.callback": "message" in callback,
        "`ack_controller` in Receiver.run_task": "ack_controller" in run_task,
    }
    for name in ("pre_execute", "run_task", "post_execute"):
        found[f"{name} in Receiver.callback"] = name in callback
    found["_running_tasks in InMemoryBroker"] = "_running_tasks" in _names_in(
        InMemoryBroker, "wait_all"
    )
    frameworks.refuse_unless_known("taskiq", found)


def _names_in(kind: type, method: str) -> set[str]:
    """The variables and attributes that a method uses, or none if it is gone."""
    code = getattr(inspect.unwrap(getattr(kind, method, object)), "__code__", None)
    return {*code.co_varnames, *code.co_names} if code else set()


class Arrival(NamedTuple):
    """A hook is told neither the receiver that calls it nor the message as it came."""

    receiver: Receiver
    message: Message

    @classmethod
    def of_caller(cls) -> Arrival | None:
        frame = frameworks.calling_frame(Receiver, "callback")
        return frame and cls((names := frame.f_locals)["self"], names["message"])

    @property
    def uses_a_process_pool(self) -> bool:
        return isinstance(self.receiver.executor, ProcessPoolExecutor)

    @property
    def data(self) -> bytes:
        return self.message if isinstance(self.message, bytes) else self.message.data

    def is_acknowledged_by_hand(self, message: TaskiqMessage) -> bool:
        return bool(message.labels.get("ack_type", self.receiver.ack_time) == "manual")

    async def acknowledge(self) -> None:
        if isinstance(self.message, AckableMessage):
            await maybe_awaitable(self.message.ack())

    def fail_if(self, refusal: Callable[[], Exception | None]) -> None:
        """From now on a delivery that has a `refusal` fails with it, and opens no dependency."""
        receiver = self.receiver
        if getattr(receiver, _REFUSES, False):
            return
        run_task = receiver.run_task

        async def run_or_refuse(
            target: Any, message: TaskiqMessage, ack_controller: Any = None
        ) -> TaskiqResult[Any]:
            if (error := refusal()) is None:
                return await run_task(target, message, ack_controller)
            result = failure(message, error)
            for middleware in reversed(receiver.broker.middlewares):
                await maybe_awaitable(middleware.on_error(message, result, error))
            by_hand = self.is_acknowledged_by_hand(message)
            if by_hand and ack_controller is not None and ack_controller.is_ackable:
                await ack_controller.ack()  # there is no body to do it
            return result

        receiver.run_task = run_or_refuse  # type: ignore[method-assign]
        setattr(receiver, _REFUSES, True)


def failure(message: TaskiqMessage, error: Exception) -> TaskiqResult[Any]:
    return TaskiqResult(
        is_err=True, return_value=None, execution_time=0, error=error, labels=message.labels
    )


def put_first(broker: AsyncBroker, middleware: TaskiqMiddleware) -> None:
    """The first is asked before any other, and told of the end after every commit and retry."""
    if broker.middlewares[:1] != [middleware]:
        broker.middlewares[:] = [
            middleware,
            *(m for m in broker.middlewares if m is not middleware),
        ]


def wrap_in_memory_deliveries(broker: InMemoryBroker, wrap: Callable[[Callback], Callback]) -> None:
    broker.receiver.callback = wrap(broker.receiver.callback)  # type: ignore[method-assign,assignment]


def deliver_in_memory(broker: InMemoryBroker, message: bytes) -> None:
    """In a task of its own, even if the broker runs tasks in place."""
    task = asyncio.create_task(broker.receiver.callback(message))
    broker._running_tasks.add(task)
    task.add_done_callback(broker._running_tasks.discard)


@cache
def mute_no_result_warning_if(condition: Callable[[], bool]) -> None:
    def keeps(record: logging.LogRecord) -> bool:
        return record.funcName != "run_task" or not condition()

    logging.getLogger("taskiq.receiver.receiver").addFilter(keeps)
