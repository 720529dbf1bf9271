# Everything is installed into the checkout: uv under .tools, and the environments under .envs.
PYTHON ?= python3
UV := $(shell command -v uv || echo .tools/uv/bin/uv)
# The tests mostly wait for leases and workers, so more of them than cores can run at once.
JOBS ?= 4
CHAOS_SECONDS ?= 60

ARQ := .envs/arq/bin/python
TASKIQ := .envs/taskiq/bin/python
BOTH := .envs/both/bin/python
PYTEST := -m pytest -q -n $(JOBS) --dist worksteal

.PHONY: demo test test-all matrix lint chaos bench server clean

demo: .envs/arq/ready .envs/taskiq/ready server
	@$(ARQ) -m testbed.demo $(ARQ) $(TASKIQ)

test: .envs/arq/ready .envs/taskiq/ready server
	$(ARQ) $(PYTEST)
	$(TASKIQ) $(PYTEST)

test-all: test matrix
	UV=$(abspath $(UV)) $(TASKIQ) $(PYTEST) -m services

matrix: .envs/arq/ready .envs/taskiq/ready .envs/both/ready .envs/oldest/ready server
	UV=$(abspath $(UV)) $(ARQ) -m testbed.matrix $(PYTEST)

lint: .envs/both/ready
	$(BOTH) -m ruff check .
	$(BOTH) -m ruff format --check .
	$(BOTH) -m mypy
	$(BOTH) -m testbed.lint_lua

chaos: .envs/arq/ready .envs/taskiq/ready server
	$(ARQ) -m testbed.chaos arq --seconds $(CHAOS_SECONDS) $(if $(SEED),--seed $(SEED))
	$(TASKIQ) -m testbed.chaos taskiq --seconds $(CHAOS_SECONDS) $(if $(SEED),--seed $(SEED))

bench: .envs/arq/ready .envs/bench/ready server
	.envs/bench/bin/python -m benchmarks --arq-python $(ARQ) $(ONLY)

server: .envs/arq/ready
	@UV=$(abspath $(UV)) $(ARQ) -m testbed.install

clean:
	rm -rf .envs .tools

.tools/uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools/uv uv==0.14.0

.envs/%/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .envs/$*
	$(UV) pip install --quiet --compile-bytecode --python .envs/$* --editable . --group $*-env
	@touch $@
