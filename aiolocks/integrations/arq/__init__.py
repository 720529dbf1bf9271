"""aiolocks for ARQ: `LockMiddleware` for the worker, and `Dispatcher` for sending jobs."""

from ...extras import require

require("arq", extra="arq", package="arq")

from .dispatcher import Dispatcher
from .middleware import LockMiddleware

__all__ = ["Dispatcher", "LockMiddleware"]
