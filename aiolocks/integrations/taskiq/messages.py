"""The stamp on a Taskiq message, and writing a received message out again."""

from taskiq import AsyncBroker, BrokerMessage, TaskiqMessage
from taskiq.labels import prepare_label

from ...jobs.stamp import Stamp

LABEL = "aiolocks"
_SERVED_DELAY = "aiolocks_delay"
PIPELINE_STEP = "_pipe_current_step"


def read_stamp(message: TaskiqMessage) -> Stamp | None:
    return Stamp.loads(message.labels[LABEL]) if LABEL in message.labels else None


def delay_of(message: TaskiqMessage | BrokerMessage) -> float:
    try:
        return max(float(message.labels.get("delay") or 0), 0.0)
    except TypeError, ValueError:
        return 0.0


def restore_delay(message: TaskiqMessage) -> None:
    if _SERVED_DELAY in message.labels:
        message.labels["delay"] = message.labels.pop(_SERVED_DELAY)


def rewrite(broker: AsyncBroker, message: TaskiqMessage, **labels: str) -> BrokerMessage:
    """The message as it came, with these labels, and its delay hidden until it arrives again."""
    kept, types = message.labels | labels, dict(message.labels_types or {})
    if "delay" in kept:
        kept[_SERVED_DELAY] = kept.pop("delay")
    for name in types.keys() & kept.keys():  # these were parsed on arrival
        kept[name], types[name] = prepare_label(kept[name])
    return broker.formatter.dumps(
        message.model_copy(update={"labels": kept, "labels_types": types})
    )
