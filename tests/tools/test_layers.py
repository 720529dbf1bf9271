import ast
from importlib.util import resolve_name

from testbed.processes import ROOT

LAYERS = [
    {"errors", "events", "snapshot", "extras", "timer", "trouble"},
    {"store"},
    {"options"},
    {"listeners"},
    {"leases"},
    {"jobs"},
    {"locks"},
    {"integrations.arq", "integrations.taskiq", "metrics", "cli", "testing"},
    {"__init__", "__main__", "integrations.__init__"},
]


def part_of(module):
    names = module.split(".")[1:]
    return ".".join(names[:2] if names[0] == "integrations" else names[:1])


def test_imports_point_downwards():
    level = {part: index for index, parts in enumerate(LAYERS) for part in parts}
    wrong = []
    for path in ROOT.glob("aiolocks/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = "." * node.level + (node.module or node.names[0].name)
                mine, theirs = (
                    part_of(module),
                    part_of(resolve_name(name, module.rpartition(".")[0])),
                )
                if mine != theirs and level[theirs] >= level[mine]:
                    wrong.append((module, name))
    assert not wrong
