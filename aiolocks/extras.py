"""Says what to install when an optional part is imported without its package."""

from contextlib import suppress
from importlib.util import find_spec


def require(module: str, extra: str, package: str) -> None:
    """It does not import the module, which can have effects of its own."""
    with suppress(ModuleNotFoundError):  # for want of a parent package
        if find_spec(module) is not None:
            return
    raise ModuleNotFoundError(
        f"this part of aiolocks needs {package}: install the extra aiolocks[{extra}], "
        f"or run `pip install {package}`",
        name=module.partition(".")[0],
    )
