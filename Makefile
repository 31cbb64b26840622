# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.venv/tools/bin

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/dataselect demo

test: .venv/installed-dev .venv/clients/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/write_commands.py > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

# open_clip's trainer needs the old webdataset, and the S3 tests need rclone as their server.
.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/webdataset-0.2 webdataset==0.2.86
	command -v rclone || micromamba create --quiet --yes --prefix $(CURDIR)/.venv/tools -c conda-forge rclone \
		|| echo "Without rclone or micromamba, the S3 tests are skipped."
	touch $@ .venv/installed

# Programs that write pools. img2dataset pins older libraries, so they get an environment of their own.
.venv/clients/installed: | $(BIN)/python
	$(BIN)/python -m venv .venv/clients
	.venv/clients/bin/pip install --quiet img2dataset standard-imghdr 'datasets[vision]'
	touch $@
