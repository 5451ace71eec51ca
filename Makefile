PYTHON ?= python3
BIN := .venv/bin
# The public logs that benchmarks and the slow tests read; see docs/development.md.
DATA ?= ../shared/data

ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo found),found)
PACKAGES := -e '.[cuda,dev]'
else
PACKAGES := -r requirements/cpu.txt -e '.[dev]'
endif
MAX_DEMO_PROCESSES = $$($(BIN)/pip show --quiet torchrec 2>/dev/null && echo 2 || echo 1)

.PHONY: install demo test test-slow lint bench bench-gpu reproduce

install: .venv/installed

.venv/installed: pyproject.toml requirements/cpu.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PACKAGES)
	touch $@

# Each process needs a separate GPU, so the demo runs one process on a single-GPU machine, and also without TorchRec.
demo: install
	$(BIN)/chronorec demo --nproc $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU)),1,$(MAX_DEMO_PROCESSES))

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

# Spark is large, and only the slow tests need it.
.venv/spark-installed: .venv/installed
	$(BIN)/pip install -e '.[spark]'
	touch $@

# A real control plane, for the Kubernetes tests. Without micromamba they are skipped, unless its binaries are on PATH.
.venv/cluster: | .venv/installed
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge \
			kubernetes-server=1.34 kubernetes-client=1.34 etcd openssl; \
	fi

test-slow: .venv/spark-installed .venv/cluster
	PATH="$$PATH:$(abspath .venv/cluster/bin)$(addprefix :,$(lastword $(wildcard /usr/lib/postgresql/*/bin)))" \
		CHRONOREC_DATA=$(abspath $(DATA)) $(BIN)/pytest -n 2 --dist loadgroup -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/compare_rivals.py $(DATA)/amazon/beauty.csv.gz $(DATA)/movielens-small/ratings.csv
	$(BIN)/python benchmarks/towers.py $(DATA)/amazon/beauty.csv.gz
	$(BIN)/python benchmarks/serving_load.py

reproduce: install
	$(BIN)/python benchmarks/reproduce.py $(DATA)

bench-gpu: install
	CHRONOREC_TEST_GPU=1 $(BIN)/pytest -n 8 tests/gpu
	$(BIN)/python benchmarks/gpu.py $(DATA)
