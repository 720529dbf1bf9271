"""`make matrix`: the tests on other servers, libraries and Pythons. Arguments go to Python."""

import os
import subprocess
import sys

from .install import conda_install
from .processes import ROOT

NEWEST_PYTHON = "3.15"


def fetched(spec, program):
    if (folder := conda_install(spec, spec.replace("=", "-"))) is None:
        sys.exit(f"{spec} could not be installed: the matrix needs micromamba or conda")
    return str(folder / program)


def on_newest_python(framework):
    uv, folder = os.environ["UV"], ROOT / f".envs/{framework}-{NEWEST_PYTHON}"
    python = fetched(f"python={NEWEST_PYTHON}", "python")
    for command in (
        ["venv", "--allow-existing", "--python", python, folder],
        ["pip", "install", "--python", folder, "--editable", ".", "--group", f"{framework}-env"],
    ):
        subprocess.run([uv, "--quiet", *command], check=True, cwd=ROOT)
    return folder.name


COMBINATIONS = [
    ("both", fetched("redis-server=6.2", "redis-server")),
    ("oldest", None),
    (on_newest_python("arq"), fetched("valkey-server", "valkey-server")),
    (on_newest_python("taskiq"), fetched("redis-server=8", "redis-server")),
]

failed = []
for environment, server in COMBINATIONS:
    name = f"{environment} on {os.path.relpath(server) if server else 'the default server'}"
    print(f"== {name}", flush=True)
    env = os.environ | ({"AIOLOCKS_TEST_SERVER": server} if server else {})
    if subprocess.run(
        [ROOT / f".envs/{environment}/bin/python", *sys.argv[1:]], env=env
    ).returncode:
        failed.append(name)
sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)
