# Each target but gpu-check sets up its own environment.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-kernel lint gpu-check vllm-check

# The comparison has a seed of its own, so its text is not that by which the run chose its best weights.
demo: .venv/installed
	$(BIN)/python qat.py --quant_cfg INT4_W_INT8_A --max_steps 8 --output_dir out/demo
	$(BIN)/python export.py --model_name_or_path out/demo --output_dir out/demo-export
	$(BIN)/python calibrate.py --quant_cfg INT4_W_INT8_A --calib_algorithm max --do_eval false --output_dir out/demo-rounded
	$(BIN)/python compare.py HuggingFaceTB/SmolLM2-135M-Instruct out/demo-rounded out/demo-export --seed 1 \
		--output_dir out/demo-compare

# Three workers keep two cores busy, since some tests mostly wait.
test: .venv/installed-dev test-kernel
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m "not slow"

test-all: .venv/installed-dev test-kernel
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

# Triton has a folder of its own: beside it, transformers would fetch kernels from the Hub in other tests.
test-kernel: .venv/installed-dev .tools/triton/installed
	PYTHONPATH=.tools/triton $(BIN)/pytest -q tests/quant/test_column_kernel.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# With the Python on the PATH, since a cluster's image has its own torch.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

vllm-check: .venv/installed .tools/vllm/installed
	$(BIN)/python benchmarks/vllm_check.py --vllm_python .tools/vllm/bin/python

.tools/vllm/installed: benchmarks/requirements-vllm.txt
	$(PYTHON) -m venv .tools/vllm
	.tools/vllm/bin/pip install -q $(PIP_FLAGS) -r benchmarks/requirements-vllm.txt
	.tools/vllm/bin/pip install -q $(PIP_FLAGS) --no-deps vllm==0.36.0 humming-kernels==0.1.20
	touch $@

.tools/triton/installed: | .venv/installed-dev
	$(BIN)/pip install -q $(PIP_FLAGS) --target .tools/triton 'triton==3.8.0; platform_system == "Linux"'
	mkdir -p .tools/triton && touch $@

.venv/installed: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(PIP_FLAGS) -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -q $(PIP_FLAGS) -r requirements-dev.txt
	touch $@
