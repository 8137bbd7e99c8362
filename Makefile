# Each target sets up what it needs in $(VENV). `make test VENV=/path` uses an environment that exists.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.memfix-ready
STACKS ?= $(basename $(notdir $(wildcard requirements/stacks/*.txt)))
# Much of a test's time is one process importing, so two files run at once.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
STACK_TESTS ?= tests/parity/test_parity.py tests/patches

# Compiling all that pip installs takes minutes, so Python caches what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-all lint stacks gpu

demo: $(READY)
	$(BIN)/memfix demo

quick: $(READY)
	$(PYTEST) -m "not slow and not extended"

test: $(READY)
	$(PYTEST) -m "not extended"

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p megatron_memfix -p benchmarks
	$(BIN)/lint-imports

stacks: $(addprefix stack-,$(STACKS))

stack-%: .stacks/% $(READY)
	PYTHONPATH=$(abspath $<) $(BIN)/pytest $(STACK_TESTS)

stack-swift-3.%: .stacks/swift-3.% $(READY)
ifdef MEGATRON_LM_PATH
	PYTHONPATH=$(abspath $<):$(MEGATRON_LM_PATH) $(BIN)/pytest $(STACK_TESTS)
else
	@echo "$@ is skipped: set MEGATRON_LM_PATH to a checkout of Megatron-LM's core_r0.15.0."
endif

gpu: $(READY) build/peers
	$(BIN)/pytest tests/kernels tests/patches/test_offload.py -m "not slow"
	$(BIN)/python -m benchmarks.gpu

$(READY): requirements/dev.txt pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements/dev.txt -e .
	touch $@

# A stack is laid over the first one. From 0.17, megatron-core declares Python 3.12 but imports on 3.11.
.PRECIOUS: .stacks/%
.stacks/%: requirements/stacks/%.txt | $(READY)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --ignore-requires-python --upgrade --target $@ -r $<
	touch $@

build/peers: benchmarks/gpu/peers.txt | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ -r $<
	touch $@
