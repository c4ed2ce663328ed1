PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STUB_VENV := .venv-stubs
CLIENTS_VENV := .venv-clients
TEXT_GENERATION_VENV := .venv-text-generation
# Files start in path order, which puts the slow ones first. By default those with few tests would come last.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
PROTOS := $(shell cd proto && find phalanx -name '*.proto')

.PHONY: install serve test test-models test-clients test-cluster chaos test-gpu bench-gpu lint docs record-release stubs

install: $(VENV)/.installed

# Pass flags as `make serve ARGS="--model-id openai-community/gpt2"`.
serve: install
	@exec $(BIN)/phalanx serve $(ARGS)

test: lint
	$(PYTEST) -m 'not models' $(ARGS)

# Every model family, weight format and kernel variant, and real weights, which it downloads.
test-models: $(VENV)/.installed-dev
	$(PYTEST) -m models $(ARGS)

test-clients: $(CLIENTS_VENV)/.installed $(TEXT_GENERATION_VENV)/.installed
	$(CLIENTS_VENV)/bin/pytest tests/clients $(ARGS)

# Needs root and iproute2, for hosts made of network namespaces.
test-cluster: $(VENV)/.installed-dev
	$(BIN)/pytest tests/cluster $(ARGS)

chaos: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# These two install nothing. They use the machine's own Python and torch, on the source where it lies.
test-gpu bench-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/proto:$(CURDIR)/router:$(CURDIR)/shard:$(CURDIR)/launcher

test-gpu:
	$(PYTHON) -m pytest tests/gpu --confcutdir tests/gpu $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m phalanx_launcher.config.flags > docs/settings.md

# Pins this version's public surface, which `make test` then holds every later commit to.
record-release: $(VENV)/.installed-dev
	$(BIN)/python -m tests.release.surface

# Stubs refuse a runtime older than their generator, so this is the oldest release that pyproject.toml allows.
stubs:
	$(PYTHON) -m venv $(STUB_VENV)
	$(STUB_VENV)/bin/pip install --quiet grpcio-tools==1.71.2
	cd proto && ../$(STUB_VENV)/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. $(PROTOS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Phalanx needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(CLIENTS_VENV)/.installed: tests/clients/requirements.txt pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]' --requirement $<
	$(@D)/bin/pip install --quiet --no-deps google-jetstream==0.2.2  # for its stubs, which need no JAX
	$(@D)/bin/pip install --quiet --no-deps tensorflow-serving-api==2.21.0  # it would add the large build of TensorFlow
	@touch $@

$(TEXT_GENERATION_VENV)/.installed: tests/clients/requirements-text-generation.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	@touch $@
