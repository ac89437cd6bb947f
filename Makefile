PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m tests
QUIET = -q -p no:cacheprovider
EVERYWHERE = tests/core tests/adapters tests/drivers tests/metrics tests/twins tests/frameworks tests/healing tests/direct
SUITES = test-gevent test-eventlet test-programs test-threads test-oldest test-floors test-docs

.PHONY: demo test $(SUITES) lint docs conformance chaos bench

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.demo

# Three at once on two cores, because the suites spend much of their time waiting for servers.
test: $(VENV)/has-test $(VENV)/oldest $(VENV)/floors
	$(MAKE) --no-print-directory --keep-going --output-sync=target -j3 $(SUITES)

test-gevent test-eventlet: test-%: $(VENV)/has-test
	$(PYTEST) $* $(QUIET) $(EVERYWHERE) tests/mongo tests/servers tests/batch

test-threads: $(VENV)/has-test
	$(PYTEST) threads $(QUIET) $(EVERYWHERE) tests/mongo

test-programs test-docs: test-%: $(VENV)/has-test $(VENV)/oldest
	$(PYTEST) threads $(QUIET) tests/$*

test-oldest: $(VENV)/has-test $(VENV)/oldest
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) gevent $(QUIET) tests/mongo tests/servers tests/batch

test-floors: $(VENV)/has-test $(VENV)/floors
	PYTHONPATH=$(abspath $(VENV)/floors) $(PYTEST) gevent $(QUIET) tests/adapters tests/metrics tests/frameworks \
		tests/drivers/test_postgresql.py tests/drivers/test_redis.py tests/drivers/test_redis_pipelining.py \
		tests/twins/test_callables.py tests/twins/test_django_orm.py tests/twins/test_sqlalchemy_pool.py \
		tests/twins/test_celery_broker.py
	PYTHONPATH=$(abspath $(VENV)/floors) $(PYTEST) threads $(QUIET) tests/twins/test_celery_results.py -k "disconnects or assigns or socket_of_its_own"
	PYTHONPATH=$(abspath $(VENV)/floors) $(PYTEST) eventlet $(QUIET) tests/core/test_lending.py tests/twins/test_callables.py

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict greenpool

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

conformance: $(VENV)/has-test
	$(BIN)/python -m tools.conformance $(ARGS)
	$(BIN)/python -m tools.conformance.redis_py

chaos: $(VENV)/has-test
	$(BIN)/python -m tools.chaos $(ARGS)

bench: $(VENV)/has-test $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

$(VENV)/oldest: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ pymongo==4.13.0 pymongocrypt==1.16.0

$(VENV)/floors: tools/floors.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ --requirement $<
