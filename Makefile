PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The compile tests build the tuned kernels with each of these, and need no GPU to do it.
ifeq ($(shell uname -s),Linux)
TRITONS := $(addprefix $(VENV)/tritons/,3.6.0 3.8.0 3.9.0)
endif

.PHONY: demo test test-gpu lint memcheck

demo: $(READY)
	$(BIN)/python examples/plan_and_run.py

# A file's tests stay in one process, since they share the ranks that they start.
test: $(READY) $(TRITONS)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# Installed aside and then renamed, so that an interrupted install is not taken for a whole one.
$(VENV)/tritons/%: | $(READY)
	rm -rf $(VENV)/.triton-$*
	$(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/.triton-$* triton==$*
	mkdir -p $(@D)
	mv $(VENV)/.triton-$* $@

# Without the caching allocator, each tensor has its own bounds.
memcheck: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=_matmul \
		$(BIN)/python -m pytest -m gpu tests/kernels/test_cases.py \
		-k "(hopper- or ampere- or portable-) and (20-4 or 147 or 131 or strides4 or 5-8)"
