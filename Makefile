PYTHON ?= python3
BIN := .venv/bin
# Real Python that every machine has: the standard library.
DEMO_SOURCE = $(shell $(BIN)/python -c 'import asyncio; print(asyncio.__path__[0])')

.PHONY: install demo test quick check oldest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/codetune preprocess --dataset '$(DEMO_SOURCE)' --out demo/shards --overwrite \
		--max-tokens 24k --seq-length 512 --validation-size 1
	$(BIN)/codetune train --shards demo/shards --out demo/run --overwrite \
		--global-batch 2 --learning-rate 2e-4
	$(BIN)/codetune generate --model demo/run --max-new-tokens 60 --prompt 'def is_even(number):'

test: install
	$(BIN)/pytest --numprocesses 2

quick: install
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

# The quick tests, on the oldest version of each dependency that pyproject.toml allows.
oldest: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --resolution lowest-direct --editable '.[cluster,quantize,s3]'
	$(BIN)/uv pip install --quiet --python build/oldest pytest pytest-xdist 'moto[server]' playwright tensorboard grimp trl
	build/oldest/bin/pytest --numprocesses 2 -m 'not slow'

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
