"""From a job's arguments to its keys."""

from .key import Key, KeySpec, digest
from .parameters import Parameters
from .several import KeyList, KeysSpec, Number, NumberSpec

__all__ = ["Key", "KeyList", "KeySpec", "KeysSpec", "Number", "NumberSpec", "Parameters", "digest"]
