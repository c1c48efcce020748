PYTHON ?= python3
BIN := .venv/bin
BASE := HuggingFaceTB/SmolLM2-135M
DEMO_PROMPT := --max-new-tokens 40 --prompt-file examples/prompt.txt

.PHONY: install demo test quick check oldest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Tunes the model on codetune's own code, which it cannot have seen, and scores it on files that were held out.
demo: install
	$(BIN)/codetune preprocess --dataset codetune/ --language python --out demo/shards --overwrite \
		--no-spy --repo-context --hold-out-by file --validation-size 6 --seq-length 512
	$(BIN)/codetune train --shards demo/shards --out demo/run --overwrite \
		--max-steps 50 --global-batch 1 --learning-rate 2e-4
	$(BIN)/codetune evaluate --model $(BASE) --model demo/run --dataset demo/shards
	$(BIN)/codetune generate --model $(BASE) $(DEMO_PROMPT)
	$(BIN)/codetune generate --model demo/run $(DEMO_PROMPT)
	$(BIN)/codetune spy stats codetune/

test: install
	$(BIN)/pytest --numprocesses 2

quick: install
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

# The quick tests, on the oldest version of each dependency that pyproject.toml allows.
oldest: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --resolution lowest-direct --editable '.[cluster,quantize,s3,serve]'
	$(BIN)/uv pip install --quiet --python build/oldest pytest pytest-xdist 'moto[server]' playwright tensorboard grimp trl openai
	build/oldest/bin/pytest --numprocesses 2 -m 'not slow'

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
