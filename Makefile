PYTHON ?= python3
# The release that the tests and benchmarks ran on. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLDEST_TESTS := tests/interop tests/solvers tests/tuning tests/evaluation tests/training/test_hub.py

.PHONY: demo test lint oldest

demo: .venv/installed
	$(BIN)/accelerate launch examples/train.py --output_dir runs/demo --resume_from_checkpoint latest
	$(BIN)/diffusers-schedules sample runs/demo --num_images 36 --output runs/demo.png

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Laid over the same environment, with the transformers, peft and hub client of its day.
oldest: .venv/installed
	$(BIN)/pip install --quiet aiohttp
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/oldest \
		diffusers==0.33.0 transformers==4.50.0 tokenizers==0.21.1 peft==0.15.0 huggingface-hub==0.30.2 \
		accelerate==1.6.0 datasets==3.5.0 fsspec==2024.12.0 pyarrow==19.0.1
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin -n 2 --dist worksteal -m "not hub" $(OLDEST_TESTS)

.venv/installed: pyproject.toml entry_points.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
