PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
S3_SERVER := build/seaweedfs/bin/weed

.PHONY: install sweep test test-slow test-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(S3_SERVER):
	micromamba create --yes --quiet --prefix $(CURDIR)/build/seaweedfs \
		--override-channels --channel conda-forge seaweedfs

sweep: $(INSTALLED)
	$(BIN)/python tuning/run_sweep.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: $(INSTALLED) $(S3_SERVER)
	$(BIN)/pytest -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/step.py --device cuda --size b5 --crop 512 --compile false \
		--steps 64 --yardstick plain tuned --yardstick-steps 20

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/squall
	ln -sfn $(addprefix ../../../,agents envs trainers tuning) build/typing/squall/
	$(BIN)/mypy
