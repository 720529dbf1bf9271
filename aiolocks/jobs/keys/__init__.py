"""From a job's arguments to its keys."""

from .key import Key, KeySpec, digest
from .parameters import Parameters

__all__ = ["Key", "KeySpec", "Parameters", "digest"]
