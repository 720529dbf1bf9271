"""`make matrix`: tests on other servers and libraries. Arguments go to Python."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from .install import conda_install
from .processes import ROOT


def fetched(spec, program):
    if (folder := conda_install(spec, spec.replace("=", "-"))) is None:
        sys.exit(f"{spec} could not be installed: the matrix needs micromamba or conda")
    return str(folder / program)


# What a server's version can affect. The processes that tests start send it nothing new.
SERVER = "(server and not processes)"
QUICK = "not (services or slow)"

REDIS_6, REDIS_8 = (fetched(f"redis-server={each}", "redis-server") for each in ("6.2", "8"))

# The environment, the server, and the tests by the marks of tests/kinds.py. The longest are first.
COMBINATIONS = [
    ("both", REDIS_6, f"{SERVER} or taskiq or docs"),
    ("taskiq", REDIS_8, SERVER),
    ("arq", fetched("valkey-server", "valkey-server"), "server"),
    ("oldest", None, "each_env or virtual"),
]


def run(environment, server, tests):
    """Returns the combination's name if it fails."""
    name = f"{environment} on {os.path.relpath(server) if server else 'the default server'}"
    chosen = f"({tests}) and {QUICK}"
    done = subprocess.run(
        [ROOT / f".envs/{environment}/bin/python", *sys.argv[1:], "-m", chosen],
        env=os.environ | ({"AIOLOCKS_TEST_SERVER": server} if server else {}),
        stdout=subprocess.PIPE,
        text=True,
    )
    print(f"== {name}: {chosen}\n{done.stdout}", end="", flush=True)
    return name if done.returncode else None


with ThreadPoolExecutor(2) as pool:
    failed = [name for name in pool.map(lambda each: run(*each), COMBINATIONS) if name]
sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)
