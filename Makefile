PYTHON ?= python3
EXPERIMENT ?= demo
PORT ?= 5000
BIN := .venv/bin
CONDA ?= $(firstword $(shell for c in micromamba mamba conda; do command -v $$c; done; true))
# Where the backends look for the interpreters that they need.
ENVS := $(or $(XDG_DATA_HOME),$(HOME)/.local/share)/infersweep

.PHONY: demo sweep ui test test-real test-slow lint setup mindspore-env optimum-env training-env

demo: setup
	$(BIN)/infersweep -m experiment=demo $(ARGS)

sweep: setup
	$(BIN)/infersweep -m experiment=$(EXPERIMENT) $(ARGS)

# One worker and no job runner: MLflow's defaults start three times slower, in six times the memory.
ui: setup
	MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false \
	$(BIN)/mlflow ui --host 127.0.0.1 --port $(PORT) --workers 1 \
		--backend-store-uri "$${MLFLOW_TRACKING_URI:-sqlite:///mlflow.db}"

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-real: setup mindspore-env optimum-env training-env
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[timm]'
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'real and not slow' $(ARGS)

test-slow: setup mindspore-env
	INFERSWEEP_TEST_KILLS=20 $(BIN)/pytest -m real -k 'slow or killed_at_any' $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

mindspore-env:
	$(if $(CONDA),,$(error Python 3.7 comes from conda-forge: install micromamba, mamba or conda))
	test -x "$(ENVS)/mindspore/bin/pip" || "$(CONDA)" create --quiet --yes \
		--prefix "$(ENVS)/mindspore" --override-channels --channel conda-forge python=3.7 pip
	"$(ENVS)/mindspore/bin/python" -m pip install --quiet --requirement environments/mindspore.txt

optimum-env training-env: %-env:
	$(PYTHON) -m venv "$(ENVS)/$*"
	"$(ENVS)/$*/bin/python" -m pip install --quiet --requirement environments/$*.txt

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; this takes a few minutes, once."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	@touch $@
