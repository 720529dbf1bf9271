"""Says what to install when an optional part is imported without its package."""

from importlib import import_module


def require(module: str, extra: str, package: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != module.split(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this part of aiolocks needs {package}: install the extra aiolocks[{extra}], "
            f"or run `pip install {package}`",
            name=error.name,
        ) from None
