"""Marks that say what a test depends on. The Makefile and the matrix choose tests by them."""

import inspect

import pytest

from testbed.apps import FRAMEWORKS

# These ask for themselves what is installed.
IN_EACH_ENV = ("tests/sim/", "tests/tools/test_in_memory.py", "tests/tools/test_testing.py")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("clocks")
    if marker and marker.args != ("real",) and inspect.iscoroutinefunction(metafunc.function):
        metafunc.parametrize("virtual_loop", marker.args, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in _kinds(item):
            item.add_marker(name)


def _kinds(item):
    given, fixtures = getattr(getattr(item, "callspec", None), "params", {}), set(item.fixturenames)
    framework = given.get("framework", item.path.parent.name)
    if framework in FRAMEWORKS:
        yield framework
    if framework in FRAMEWORKS or "framework" in fixtures or item.nodeid.startswith(IN_EACH_ENV):
        yield "each_env"
    if given.get("virtual_loop") == "virtual":
        yield "virtual"
    elif fixtures & {"server", "shared_server"} and given.get("server") != "in memory":
        yield "server"
    if fixtures & {"spawn", "terminal"}:
        yield "processes"
    if item.path.name == "test_docs.py":
        yield "docs"
