PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The compile tests build the tuned kernels with each of these, and need no GPU to do it.
TRITON_RELEASES := 3.6.0 3.8.0 3.9.0
ifeq ($(shell uname -s),Linux)
TRITONS := $(addprefix $(VENV)/tritons/,$(TRITON_RELEASES))
endif

# A file's tests stay in one process, since they share the ranks that they start, and conftest.py
# puts the longest files first. Each process has one core, and its children reuse its bytecode.
# Huge pages spare large tensors most of their page faults.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-gpu lint memcheck

demo: $(READY)
	$(BIN)/python examples/plan_and_run.py

test: $(READY) $(TRITONS)
	$(PYTEST) -m "not slow"

test-all: $(READY) $(TRITONS)
	$(PYTEST)

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With no network, an environment that was once whole is used as it is.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' && touch $@ \
		|| { test -f $@ && echo "warning: $(VENV) could not be brought up to date" >&2; }

# Installed aside and then renamed, so that an interrupted install is not taken for a whole one.
$(VENV)/tritons/%: | $(READY)
	rm -rf $(VENV)/.triton-$*
	mkdir -p $(@D)
	$(BIN)/python -m pip install --quiet --retries 2 --no-deps --target $(VENV)/.triton-$* triton==$* \
		&& mv $(VENV)/.triton-$* $@ \
		|| echo "warning: Triton $* could not be installed, so its tests will skip" >&2

# Without the caching allocator, each tensor has its own bounds. cuda-bindings asks the driver for
# functions that it may lack, so failed calls are no error.
MEMCHECK := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	--report-api-errors no \
	$(addprefix --kernel-name kns=,_matmul _grouped _slots _matvec expand_tiles sample_ copy_runs round_tokens restride _split encode decode moments) --kernel-name kne=add \
	$(BIN)/python -m pytest -m gpu

memcheck: $(READY)
	$(MEMCHECK) tests/kernels/gemm/test_cases.py \
		-k "(hopper- or ampere- or portable-) and (20-4 or 147 or 131 or strides4 or 5-8)"
	$(MEMCHECK) tests/kernels/gemm/test_quantized.py \
		-k "(hopper- or ampere- or portable-) and (ragged or strides)"
	$(MEMCHECK) tests/kernels/gemm/test_bitmap_layouts.py -k "None-3-"
	$(MEMCHECK) tests/kernels/gemm/test_grouped_on_gpu.py -k "same_right_bits and (37 or 683)"
	$(MEMCHECK) tests/kernels/gemm/test_rounding.py -k "any_mix or to_the_bit"
	$(MEMCHECK) tests/kernels/gemm/test_values.py -k None
	$(MEMCHECK) tests/kernels/test_decode_attention.py
	$(MEMCHECK) tests/nn/test_padding.py -k "bit_for_bit or strides"
	$(MEMCHECK) tests/codec/test_fused.py -k reference
