PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
ENVIRONMENTS := .venv/.ready .venv-paddlenlp/.ready .venv-reference/.ready

.PHONY: demo environments lint test-quick test test-slow test-extended test-rdma soak bench docs

demo: .venv/.ready
	$(BIN)/python -m harness.examples recipes/demo.yaml
	rm -rf runs/demo
	$(BIN)/python -m harness.run recipes/demo.yaml --local-nodes 2

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-quick: .venv/.ready
	$(PYTEST) -n 2 --dist loadgroup -m "not (waits or paddle or pods or slow or deploy or rdma or soak)"

test: $(ENVIRONMENTS)
	$(PYTEST) -n 2 --dist loadgroup -m "not (slow or deploy or rdma or soak)"

test-slow: $(ENVIRONMENTS) .venv-paddle330/.ready
	$(PYTEST) -n 2 --dist loadgroup -m "slow and not extended"

test-extended: $(ENVIRONMENTS)
	$(PYTEST) -n 2 --dist loadgroup -m extended

test-rdma: .venv/.ready
	$(PYTEST) -m rdma

soak: .venv/.ready
	$(PYTEST) -m soak -s

bench: $(ENVIRONMENTS) .venv-etcd3/.ready
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.ready
	$(BIN)/python -m harness.recipe.reference docs

environments: $(ENVIRONMENTS) .venv-paddle330/.ready

.venv/.ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[cpu,paddleformers,monitor,dev]"
	touch $@

# The two engines need different versions of one dependency.
.venv-paddlenlp/.ready: setup.cfg
	$(PYTHON) -m venv .venv-paddlenlp
	.venv-paddlenlp/bin/pip install --quiet -e ".[cpu,paddlenlp]"
	touch $@

# The independent answer that losses and exported weights are compared with.
.venv-reference/.ready: tests/reference-requirements.txt
	$(PYTHON) -m venv .venv-reference
	.venv-reference/bin/pip install --quiet -r $<
	touch $@

# The Paddle that the vendor's guides install, and nothing else. A test puts it before .venv's on PYTHONPATH.
.venv-paddle330/.ready: | .venv/.ready
	rm -rf .venv-paddle330
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-paddle330 paddlepaddle==3.3.0
	touch $@

# Paddle's own launcher needs this client to restart a job. Only a benchmark uses it.
.venv-etcd3/.ready: | .venv/.ready
	rm -rf .venv-etcd3
	$(BIN)/pip install --quiet --no-deps --target .venv-etcd3 etcd3 grpcio tenacity six
	touch $@

-include deploy.mk
