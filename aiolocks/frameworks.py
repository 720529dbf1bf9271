"""What can be told about ARQ, Taskiq and their injectors without importing any of them.

Decorators run in processes that may have no integration loaded, so this much sits below them.
"""

CONTEXT_PARAMETER = "ctx"  # ARQ's name for the first parameter, which the worker fills in

_INJECTORS = ("taskiq_dependencies", "fastapi", "dishka")


def is_injection_marker(marker: object) -> bool:
    return type(marker).__module__.startswith(_INJECTORS)
