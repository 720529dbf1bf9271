# Everything is installed into the checkout: uv under .tools, and the environments under .envs.
PYTHON ?= python3
UV := $(shell command -v uv || echo .tools/uv/bin/uv)
# For each of two runs side by side. Tests on real servers mostly wait, so it is more than the cores.
JOBS ?= 3
CHAOS_SECONDS ?= 60
# The tests start hundreds of Pythons, and with this set each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

ARQ := .envs/arq/bin/python
TASKIQ := .envs/taskiq/bin/python
BOTH := .envs/both/bin/python
PYTEST := -m pytest -q -n $(JOBS) --dist worksteal

.PHONY: demo test test-arq test-taskiq test-all slow services matrix lint sim chaos bench server clean

demo: .envs/arq/ready .envs/taskiq/ready server
	@$(ARQ) -m testbed.demo $(ARQ) $(TASKIQ)

test: .envs/arq/ready .envs/taskiq/ready server
	@$(MAKE) --no-print-directory --keep-going --jobs 2 test-arq test-taskiq

test-arq: .envs/arq/ready
	$(ARQ) $(PYTEST)

test-taskiq: .envs/taskiq/ready
	$(TASKIQ) $(PYTEST) -m "each_env and not (services or slow)"

# One after another: renewing 100,000 leases, in `services`, needs a core to itself.
test-all: test matrix slow services

slow: .envs/arq/ready .envs/taskiq/ready server
	$(ARQ) $(PYTEST) -m "slow and not services"
	$(TASKIQ) $(PYTEST) -m "slow and each_env and not services"

services: .envs/taskiq/ready server
	UV=$(abspath $(UV)) $(TASKIQ) $(PYTEST) -m services

matrix: .envs/arq/ready .envs/taskiq/ready .envs/both/ready .envs/oldest/ready server
	UV=$(abspath $(UV)) $(ARQ) -m testbed.matrix $(PYTEST)

lint: .envs/both/ready
	$(BOTH) -m ruff check .
	$(BOTH) -m ruff format --check .
	$(BOTH) -m mypy
	$(BOTH) -m testbed.lint_lua

sim: .envs/arq/ready .envs/taskiq/ready
	@$(ARQ) -m testbed.sim $(ARQ) $(TASKIQ) $(if $(SEED),--seed $(SEED)) $(if $(SEEDS),--seeds $(SEEDS)) \
		$(if $(PLANT),--plant "$(PLANT)")

chaos: .envs/arq/ready .envs/taskiq/ready server
	@$(MAKE) --no-print-directory --keep-going --jobs 2 --output-sync chaos-arq chaos-taskiq

chaos-%: .envs/%/ready
	.envs/$*/bin/python -m testbed.chaos $* --seconds $(CHAOS_SECONDS) $(if $(SEED),--seed $(SEED))

bench: .envs/arq/ready .envs/bench/ready server
	.envs/bench/bin/python -m benchmarks --arq-python $(ARQ) $(ONLY)

server: .envs/arq/ready
	@UV=$(abspath $(UV)) $(ARQ) -m testbed.install

clean:
	rm -rf .envs .tools

.tools/uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools/uv uv==0.14.1

.envs/%/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .envs/$*
	$(UV) pip install --quiet --compile-bytecode --python .envs/$* --editable . --group $*-env
	@touch $@
