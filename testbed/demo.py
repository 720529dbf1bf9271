"""`make demo`: the arguments are the interpreters of the ARQ and the Taskiq environment."""

import json
import subprocess
import sys

from .processes import ROOT, exit_on_sigterm
from .servers import Server


def measure(python, url):
    command = [python, "-m", "testbed.demo_app", url]
    # In its own session, so that it hears of Ctrl-C once, from us, and can stop its workers.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=ROOT, start_new_session=True
    ) as child:
        try:
            output = child.communicate()[0]
        finally:
            child.terminate()
            child.wait()
    if child.returncode:
        sys.exit("the demo failed")
    return json.loads(output)


exit_on_sigterm()
try:
    with Server() as server:
        print("Running two real workers of each framework on a throwaway Redis...\n", flush=True)
        arq, taskiq = (
            measure(python, f"{server.url}/{n}") for n, python in enumerate(sys.argv[1:])
        )
except KeyboardInterrupt:
    sys.exit(130)
print(f"{'':56}{'ARQ':>8}{'Taskiq':>8}")
for label in arq:
    print(f"{label:56}{arq[label]:>8}{taskiq[label]:>8}")
