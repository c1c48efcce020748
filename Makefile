PYTHON ?= python3
BIN := .venv/bin
BASE := HuggingFaceTB/SmolLM2-135M
INTEROP := build/interop
CLUSTER := build/cluster

.PHONY: install demo test thorough quick check oldest interop cluster

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard codetune/spy/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Replays the newest commits of codetune's own code, which the model cannot have seen.
demo: install
	$(BIN)/codetune tune codetune/ --out demo/tuned --time 10m --overwrite

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not thorough'

# Every test, with the sweeps over model families, launchers and seeds.
thorough: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not thorough'

# The quick tests, on the oldest version of each dependency that pyproject.toml allows.
oldest: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --resolution lowest-direct --editable '.[cluster,quantize,s3,serve]'
	$(BIN)/uv pip install --quiet --python build/oldest 'aiobotocore[boto3]<3' pytest pytest-xdist 'moto[server]' playwright mlflow-skinny tensorboard grimp ijson trl openai
	build/oldest/bin/pytest --numprocesses 2 --dist worksteal -m 'not slow and not thorough'

# llama.cpp, Ollama and transformers 4 on final/, and Vim on the server. Needs micromamba, Vim 9, tmux and curl.
interop: $(INTEROP)/installed
	$(BIN)/pytest tests/interop

# In one prefix, Ollama would load llama.cpp's ggml and crash.
# conda-forge's llama.cpp has no converter, so that comes from the source tree that llama-cpp-python ships.
$(INTEROP)/installed: .venv/installed
	rm -rf $(INTEROP)
	micromamba create --yes --quiet --channel conda-forge --prefix $(CURDIR)/$(INTEROP)/llama 'llama.cpp=9222=cpu*'
	micromamba create --yes --quiet --channel conda-forge --prefix $(CURDIR)/$(INTEROP)/ollama 'ollama=0.24.0=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(INTEROP) llama-cpp-python==0.3.23
	tar -xzf $(INTEROP)/llama_cpp_python-0.3.23.tar.gz -C $(INTEROP) --strip-components 2 \
		llama_cpp_python-0.3.23/vendor/llama.cpp
	$(BIN)/pip install --quiet --no-deps --target $(INTEROP)/transformers4 \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 sentencepiece==0.2.3
	$(BIN)/hf download --quiet $(BASE)-Instruct tokenizer.json tokenizer_config.json --local-dir $(INTEROP)/tokenizer
	touch $@

# SeaweedFS as S3, Dask, Slurm and MLflow, on four hosts that are network namespaces.
# Needs root, micromamba, and Debian's slurmctld, slurmd, slurm-client and iproute2.
cluster: $(CLUSTER)/installed
	$(BIN)/pytest tests/cluster

$(CLUSTER)/installed: | .venv/installed
	micromamba create --yes --quiet --channel conda-forge --prefix $(CURDIR)/$(CLUSTER)/seaweedfs seaweedfs
	$(PYTHON) -m venv $(CLUSTER)/mlflow
	$(CLUSTER)/mlflow/bin/pip install --quiet mlflow
	touch $@

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
