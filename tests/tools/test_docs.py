"""The manual's snippets, and the types that users see."""

import ast
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from textwrap import indent

import pytest

from testbed.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]

needs_checkers = pytest.mark.skipif(
    not all(map(find_spec, ("mypy", "pyright", "arq", "taskiq"))), reason="run by `make matrix`"
)

# The names that the snippets take for granted.
PRELUDE = """
import logging
from dataclasses import dataclass
from arq import create_pool, cron
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from taskiq_redis import RedisStreamBroker
from aiolocks import Locks, Skipped, current_lease
from aiolocks.integrations.arq import Dispatcher, LockMiddleware
url: str
locks: Locks
log: logging.Logger
engine: AsyncEngine
session: AsyncSession
broker: RedisStreamBroker
queue: Dispatcher
@dataclass
class Order:
    customer_id: int
async def save(name: str, *, fence: int) -> None: ...
async def apply_webhook(ctx: object, account_id: int, amount: int) -> None: ...
async def build_report(ctx: object, user_id: int) -> None: ...
"""
GIVEN = set(re.findall(r"^(?:async def |class )?(\w+)(?=[:(])", PRELUDE, re.MULTILINE)) | {
    name for line in re.findall(r"import (.*)", PRELUDE) for name in line.split(", ")
}


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def check(*command):
    return subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True
    )


async def test_the_first_example_runs(server):
    saved, names = [], {"__name__": __name__}

    async def save(name, fence):
        saved.append((name, fence > 0))

    code = snippets(PAGES[0])[0].replace("redis://localhost:6379/0", server.url)
    exec(code, names := names | {"save": save})
    async with names["locks"]:
        await names["rename"](42, "new")
        await names["apply_webhook"]({}, 42, 5)
    assert saved == [("new", True)]


def test_the_testing_page_passes_as_printed(framework, tmp_path):
    page = snippets(ROOT / "docs/testing.md")
    (code,) = (each for each in page if f"integrations.{framework}" in each)
    start = 'from aiolocks import Locks\nlocks = Locks("redis://127.0.0.1:1")\n'
    (path := tmp_path / "test_page.py").write_text(start + code)
    done = check("pytest", "-q", "-o", "asyncio_mode=auto", "--rootdir", tmp_path, path)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout


@needs_checkers
def test_every_snippet_type_checks(tmp_path):
    (tmp_path / "prelude.py").write_text(PRELUDE)
    for number, code in enumerate(code for page in PAGES for code in snippets(page)):
        own = {alias.name for node in ast.parse(code).body for alias in getattr(node, "names", [])}
        own |= {node.name for node in ast.parse(code).body if hasattr(node, "name")}
        imports = ", ".join(sorted(GIVEN - own))
        # In a function, because snippets await at their top level.
        module = (
            f"from prelude import {imports}\nasync def snippet() -> None:\n{indent(code, '    ')}"
        )
        (tmp_path / f"snippet_{number}.py").write_text(module)
    assert number > 10
    done = check("mypy", "--config-file=", "--check-untyped-defs", tmp_path)
    assert done.returncode == 0, done.stdout


@needs_checkers
def test_users_types_under_mypy_and_pyright():
    path = ROOT / "tests/tools/typed_usage.py"
    lines = enumerate(path.read_text().splitlines(), 1)
    expected = {number for number, line in lines if line.endswith("# wrong")}
    by_mypy = re.findall(r":(\d+): error", check("mypy", path).stdout)
    report = json.loads(
        check("pyright", "--outputjson", "--pythonpath", sys.executable, path).stdout
    )
    by_pyright = [each["range"]["start"]["line"] + 1 for each in report["generalDiagnostics"]]
    assert set(map(int, by_mypy)) == set(by_pyright) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        if not target.exists() or (
            anchor and anchor not in [h.lower().replace(" ", "-") for h in headings]
        ):
            broken.append((path, anchor))
    assert not broken
