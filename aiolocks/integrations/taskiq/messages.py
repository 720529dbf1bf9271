"""The stamp on a Taskiq message, and writing a received message out again."""

from taskiq import AsyncBroker, BrokerMessage, TaskiqMessage
from taskiq.labels import prepare_label

from ...jobs.stamp import Stamp

LABEL = "aiolocks"
PIPELINE_STEP = "_pipe_current_step"


def read_stamp(message: TaskiqMessage) -> Stamp | None:
    return Stamp.loads(message.labels[LABEL]) if LABEL in message.labels else None


def delay_of(message: TaskiqMessage | BrokerMessage) -> float:
    try:
        return max(float(message.labels.get("delay") or 0), 0.0)
    except (TypeError, ValueError):
        return 0.0


def rewrite(broker: AsyncBroker, message: TaskiqMessage, **labels: str) -> BrokerMessage:
    """The message as it came, but with these labels and without the delay that it has served."""
    kept = {name: value for name, value in message.labels.items() if name != "delay"} | labels
    types = dict(message.labels_types or {})
    for name in types.keys() & kept.keys():  # these were parsed on arrival
        kept[name], types[name] = prepare_label(kept[name])
    return broker.formatter.dumps(
        message.model_copy(update={"labels": kept, "labels_types": types})
    )
