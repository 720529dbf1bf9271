"""A few dozen seeds, and the simulator's own promises. `make sim` runs a thousand."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from testbed.apps import FRAMEWORKS
from testbed.processes import ROOT
from testbed.promises.checker import account
from testbed.promises.declarations import Application, Call, Kind, Rule
from testbed.promises.known import KNOWN
from testbed.sim import plan as plans
from testbed.sim.plan import Arrival, Trouble, draw, framework_of
from testbed.sim.planted import FAULTS, planted
from testbed.sim.shrink import shrink
from testbed.sim.verdict import judge


def here(seeds):
    return [seed for seed in seeds if framework_of(seed) in FRAMEWORKS]


def planted_here(*names):
    return [name for name in names if here([FAULTS[name].seed])]


def first_seed(framework):
    return plans.FRAMEWORKS.index(framework)


@pytest.mark.parametrize("seed", here(range(36)))
def test_a_seed_breaks_no_promise_in_a_new_way(seed):
    verdict = judge(draw(seed))
    for violation, _, _, history in verdict.new:
        text = f"{violation.promise}: {violation.text}\n{account(history, violation)}"
        pytest.fail(f"{text}\nFor a shorter account: make sim SEED={seed} SEEDS=1")
    assert verdict.history.logs


@pytest.mark.parametrize("known", [e for e in KNOWN if here([e.seed])], ids=lambda each: each.name)
def test_a_known_failure_still_shows(known):
    """If it has been fixed, delete it. If the generator has changed, `make sim` lists new seeds."""
    verdict = judge(draw(known.seed), rename="names decide nothing" in known.promises)
    assert known.name in [each.known for each in verdict.findings]


@pytest.mark.slow
@pytest.mark.parametrize("name", planted_here(*FAULTS))
def test_a_planted_fault_is_caught(name):
    """If the generator has changed, `make sim PLANT=...` finds a new seed."""
    fault = FAULTS[name]
    assert not judge(draw(fault.seed), rename=False).new
    with planted(name):
        new = judge(draw(fault.seed), rename=False).new
    assert fault.breaks in {each.violation.promise for each in new}


@pytest.mark.slow
@pytest.mark.parametrize("name", planted_here("a lock admits one too many"))
def test_a_failure_shrinks_to_a_few_lines(name):
    plan = draw(FAULTS[name].seed)
    with planted(name):
        violation, _, small, history = shrink(judge(plan, rename=False).new[0])
    assert len(small.arrivals) <= 3 < len(plan.arrivals) and not small.troubles
    assert len(account(history, violation).splitlines()) < 25


def test_another_process_gives_the_same_digest(framework):
    seeds = range(first_seed(framework), 6, 2)
    code = f"""
from testbed.sim.plan import draw
from testbed.sim.verdict import judge
print(*[judge(draw(seed), False).digest for seed in reversed({seeds})])
"""
    env = os.environ | {"PYTHONHASHSEED": "7", "TZ": "Asia/Tokyo"}
    theirs = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    ours = [judge(draw(seed), False).digest for seed in seeds]
    assert theirs.split()[::-1] == ours and len(set(ours)) == len(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", planted_here("a batch with no reply is not sent again"))
def test_the_command_prints_the_seed_the_promise_and_a_digest(name):
    seed, pythons = FAULTS[name].seed, [sys.executable] * 2
    options = ["--seed", str(seed), "--seeds", "1", "--plant", name]
    done = subprocess.run(
        [sys.executable, "-m", "testbed.sim", *pythons, *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f'seed {seed} on {framework_of(seed)} breaks "{FAULTS[name].breaks}"' in done.stdout
    assert done.stdout.splitlines()[-1].startswith(f"seeds {seed} to {seed}: 1 failed, digest ")


def test_an_ordered_job_that_gives_up_in_an_outage_leaves_its_line(framework):
    kind = Kind("job", (Rule("lock", ("k",), order_timeout=900, max_wait=0),))
    plan = replace(
        draw(first_seed(framework)),
        application=Application(30, ({"job": kind},)),
        arrivals=(Arrival(2, "client0", Call("c0", "job")),),
        troubles=(Trouble(1, "outage", "client0", 12, operation="places.expect"),),
        park=True,
    )
    verdict = judge(plan, rename=False)
    assert verdict.history.logs["c0"].outcome["error"] == "LockBusy" and not verdict.findings
