PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# dvc.yaml calls `bagshift`, which must be this environment's.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test test-all lint docs bench ui

run: .venv/.installed
	@# DVC needs dvc.lock to be tracked, and a run of the example should leave the checkout clean.
	@if test -e .git; then git update-index --skip-worktree dvc.lock; \
	else $(BIN)/dvc config --local core.no_scm true; fi
	$(BIN)/dvc repro

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

ui: .venv/.installed
	$(BIN)/bagshift ui

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	@touch $@ .venv/.installed
