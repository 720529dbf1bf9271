import ast
from importlib.util import resolve_name

import pytest

from testbed.processes import ROOT

LAYERS = [
    {"errors", "events", "snapshot", "extras", "clock"},
    {"timer"},
    {"trouble", "frameworks"},
    {"store"},
    {"options"},
    {"event_log"},
    {"listeners"},
    {"leases"},
    {"jobs"},
    {"locks"},
    {"integrations.arq", "integrations.taskiq", "metrics"},
    {"cli", "testing"},
    {"__init__", "__main__", "integrations.__init__"},
]


LEVEL = {part: index for index, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    """A name that is no module, such as `aiolocks.Locks`, belongs to its package's __init__."""
    names = [*module.split(".")[1:], "__init__"]
    package, name = ("integrations.", names[1]) if names[0] == "integrations" else ("", names[0])
    path = ROOT / "aiolocks" / package.rstrip(".") / name
    return package + (name if path.is_dir() or path.with_suffix(".py").exists() else "__init__")


def imports(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{each.name}" for each in node.names)


def wrong_imports(module, source):
    mine = part_of(module)
    ours = [name for name in imports(module, source) if name.split(".")[0] == "aiolocks"]
    return [name for name in ours if part_of(name) != mine and LEVEL[part_of(name)] >= LEVEL[mine]]


def test_imports_point_downwards():
    wrong = []
    for path in ROOT.glob("aiolocks/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        wrong += [(module, name) for name in wrong_imports(module, path.read_text())]
    assert not wrong


@pytest.mark.parametrize(
    "source",
    [
        "from ..jobs.run import Run",
        "from .. import errors, jobs",
        "from .. import Locks",
        "from aiolocks.jobs import run",
        "from aiolocks import errors, jobs",
        "import os, aiolocks.jobs.run",
        "import aiolocks",
        "def later():\n    import aiolocks.integrations.arq",
    ],
)
def test_an_upward_import_is_noticed_however_it_is_spelt(source):
    assert len(wrong_imports("aiolocks.store.link", source)) == 1
