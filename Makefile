PYTHON ?= python3
NOX := .venv/bin/nox
READY := .venv/.ready

# Recipes read these from the environment, so that the shell never takes their text for code.
override CASE := $(value CASE)
override REPORT := $(value REPORT)
override SCALE := $(value SCALE)
override SITE := $(value SITE)
override ARGS := $(value ARGS)
export CASE REPORT SCALE SITE ARGS

.PHONY: help repro cases image test-quick test test-stacks lint types setup schemas requirements

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "  make %-13s %s\n", $$1, $$2}'

repro: $(READY) ## Run a case: CASE=NAME_OR_FILE [SCALE=cpu] [SITE=FILE] [ARGS="--pin ..."]; or REPORT=FILE
	@$(NOX) -s run

cases: $(READY) ## Run every case that this machine can decide: [SCALE=cpu] [SITE=FILE] [ARGS=--fixed]
	@$(NOX) -s cases

image: $(READY) ## Build a case's image: CASE=NAME_OR_FILE [SITE=FILE] [ARGS="--push REF"]
	@$(NOX) -s build

test-quick: $(READY) ## Run the tests that need no torch, browser or daemon, in under a minute
	@$(NOX) -s quick_tests

test: $(READY) ## Run the tests, with real ranks on two stacks. ARGS choose others: ARGS="tests/cli -k bundle"
	@$(NOX) -s tests

test-stacks: $(READY) ## Run the tests that `make test` leaves out: further stacks, Docker and Slurm
	@$(NOX) -s stack_tests

lint: $(READY) ## Check style (ruff), the layering of packages (import-linter) and the workflows (actionlint)
	@$(NOX) -s lint workflows

types: $(READY) ## Check the source's types (mypy, strict)
	@$(NOX) -s types

setup: $(READY) ## Install the tools into .venv; every other target does this when it must

schemas: $(READY) ## Write the JSON Schemas of a case and of a verdict again
	@$(NOX) -s schemas

requirements: $(READY) ## Lock the tools' own dependencies again, after a change to pyproject.toml
	@$(NOX) -s requirements

$(READY): requirements.txt pyproject.toml
	@echo "Installing the tools into .venv" >&2
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 10) else "Python 3.10 or later is needed: set PYTHON")'
	@$(PYTHON) -m venv .venv
	@.venv/bin/python -m pip install -qq --disable-pip-version-check --require-hashes -r requirements.txt >&2
	@.venv/bin/python -m pip install -qq --disable-pip-version-check --no-deps --no-build-isolation -e . >&2
	@.venv/bin/python -m compileall -q repro >&2
	@touch $@
