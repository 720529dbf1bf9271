"""aiolocks for Taskiq: one middleware, for both `.kiq()` and the worker."""

from ...extras import require

require("taskiq", extra="taskiq", package="taskiq")

from .middleware import LockMiddleware

__all__ = ["LockMiddleware"]
