# Each target builds $(VENV) if it is not there. An environment that make did not build is used as it is.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.memfix-ready
MADE_HERE := .memfix-made
OLDEST_VENV ?= .stacks/torch-2.6
FLASH_ATTN := .stacks/flash-attn-2 .stacks/flash-attn-4
WHEELS ?= wheels
NODE_MACHINE ?= x86_64
STACKS ?= $(basename $(notdir $(wildcard requirements/stacks/*.txt))) torch-2.6 deepep
# Much of a test's time is one process importing, so two files run at once.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
# What a stack runs. swift 4.6 cannot use megatron-core 0.15 or from 0.20, so those run a plain program. swift up to 4.0
# changes Megatron's classes for its own models alone. Transformer Engine's releases differ in how they accumulate
# gradients, and in what they save.
SWIFT_TESTS := -m "not extended" tests/convergence/test_parity.py tests/distributed/tools/test_record_release.py
PLAIN_TESTS := tests/distributed/test_support_options.py tests/distributed/test_plain_program.py tests/distributed/test_tiled_function.py \
	tests/distributed/test_skipping.py tests/distributed/test_sparse_attention.py tests/distributed/test_minor_hooks.py \
	tests/distributed/test_users_code.py tests/distributed/test_deepseek_v4.py tests/distributed/test_skip_recompute.py \
	tests/distributed/test_deepep.py tests/distributed/test_one_rank_alone.py tests/distributed/test_lockstep.py \
	tests/distributed/test_numeric_check.py::test_a_checked_run_equals_an_unchecked_one_bit_for_bit \
	tests/distributed/test_numeric_check.py::test_an_observer_sees_what_it_sees_under_stock
PLAIN_STACKS := stack-core-0.15 stack-core-0.20 stack-core-0.21
STACK_TESTS ?= $(SWIFT_TESTS) $(PLAIN_TESTS)
$(PLAIN_STACKS): export PLAIN_PROGRAM_ONLY = 1
$(PLAIN_STACKS): STACK_TESTS = $(PLAIN_TESTS) tests/distributed/test_without_a_trainer.py \
	tests/distributed/test_parked.py::test_weights_that_a_module_reads_past_their_own_stay_plain
# These hold cases that the first stack skips: packed sparse attention, LoRA under FSDP, and two heads.
stack-core-0.19: STACK_TESTS += tests/distributed/tools/test_trace_long_jobs.py tests/convergence/test_fsdp.py \
	tests/distributed/test_heads.py::test_same_result_from_less_memory
# Stock swift 4.6 cannot import mcore-bridge 1.8. The tests' forked ranks supply the one name that it lacks.
stack-bridge-1.8: STACK_TESTS = tests/convergence/test_parity.py -k "qwen3_5 or qwen3_next_mtp or tp2_ep2_video"
stack-megatron-bridge-0.8: STACK_TESTS = tests/convergence/test_megatron_bridge.py
stack-verl-%: STACK_TESTS = tests/convergence/test_verl.py
stack-swift-%: STACK_TESTS = $(SWIFT_TESTS)
stack-te-%: STACK_TESTS = tests/convergence/test_parity.py tests/distributed/test_quantisation.py \
	-k "bf16_lora or bf16_full_trained_tower or bf16_offload or quantisation"

# Compiling all that pip installs takes minutes, so Python caches what it imports.
unexport PYTHONDONTWRITEBYTECODE
# These would send pip's work to another environment.
unexport PIP_TARGET PIP_PREFIX PIP_ROOT PIP_USER PIP_PYTHON

# Nonempty if make built the environment $(1), or is about to. Nothing is installed into any other.
is_ours = $(or $(wildcard $(1)/$(MADE_HERE)),$(if $(wildcard $(1)/*),,new))

# Builds the environment that the target is in, and installs $(1) there.
define build_environment
mkdir -p $(@D) && touch $(@D)/$(MADE_HERE)
test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --quiet --no-compile $(1)
touch $@
endef
set_up = $(if $(call is_ours,$(@D)),$(call build_environment,$(1)),@echo "make did not build $(@D), and uses it as it is.")

# `make gpu` runs in the environment that is named, or else in the active one if it has torch, or else in .venv.
HAS_TORCH = $(shell $(PYTHON) -c "from importlib.util import find_spec; print(find_spec('torch') or '')")
ifeq ($(origin VENV),file)
GPU_PYTHON = $(if $(HAS_TORCH),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))
else
GPU_PYTHON = $(BIN)/python
endif

.PHONY: env demo unit quick test test-all lint stacks torch-2.6 wheels gpu

demo: $(READY)
	$(BIN)/memfix demo

env: $(READY)

unit: $(READY)
	$(PYTEST) -p tests.utils.without_torch tests/unit

quick: unit
	$(PYTEST) --ignore tests/unit -m "not slow and not extended"

test: unit $(FLASH_ATTN)
	$(PYTEST) --ignore tests/unit -m "not extended"

test-all: unit $(FLASH_ATTN)
	$(PYTEST) --ignore tests/unit

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p megatron_memfix -p benchmarks
	$(BIN)/lint-imports

stacks: $(addprefix stack-,$(STACKS))

stack-%: .stacks/% $(READY)
	env -u MEGATRON_LM_PATH PYTHONPATH=$(abspath $<) $(BIN)/pytest $(STACK_TESTS)

stack-swift-3.%: .stacks/swift-3.% $(READY)
	$(if $(MEGATRON_LM_PATH),,$(error $@ needs MEGATRON_LM_PATH: a checkout of Megatron-LM's core_r0.15.0))
	PYTHONPATH=$(abspath $<):$(MEGATRON_LM_PATH) $(BIN)/pytest $(STACK_TESTS)

stack-torch-2.6: torch-2.6 ;

# DeepSeek publishes no package of DeepEP.
stack-deepep: $(READY)
	$(if $(DEEPEP_PATH),,$(error $@ needs DEEPEP_PATH: a checkout of DeepEP v1.2.1))
	env -u MEGATRON_LM_PATH PYTHONPATH=$(DEEPEP_PATH) $(BIN)/pytest tests/distributed/test_deepep.py

torch-2.6: $(OLDEST_VENV)/.memfix-ready
	env -u MEGATRON_LM_PATH $(OLDEST_VENV)/bin/python -m benchmarks.gpu.wheels --wheels $(WHEELS) run pytest \
		tests/gpu tests/distributed/test_plain_program.py tests/distributed/test_tiled_function.py

wheels:
	$(PYTHON) -m benchmarks.gpu.wheels --wheels $(WHEELS) fill --machine $(NODE_MACHINE) --python $(NODE_PYTHON)

gpu:
	$(GPU_PYTHON) -m benchmarks.gpu.node --wheels $(WHEELS) $(GPU_OPTIONS)

$(READY): requirements/dev.txt requirements/constraints.txt pyproject.toml setup.py megatron_memfix.pth
	$(call set_up,-r $< -c requirements/constraints.txt -e .)

$(OLDEST_VENV)/.memfix-ready: requirements/oldest-torch.txt
	$(call set_up,-r $<)

# Only their Python, off the search path, for tests/distributed/test_real_attention.py. These variables skip the build.
$(FLASH_ATTN): .stacks/%: requirements/%.txt | $(READY)
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(BIN)/python -m pip install --quiet \
		--no-compile --no-deps --no-build-isolation --upgrade --target $@ -r $<
	touch $@

# A stack is laid over the first one. From 0.17, megatron-core declares Python 3.12 but imports on 3.11.
.PRECIOUS: .stacks/%
.stacks/%: requirements/stacks/%.txt | $(READY)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --ignore-requires-python --upgrade --target $@ -r $<
	touch $@
