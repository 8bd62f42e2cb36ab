PYTHON ?= python3
VENV := .venv

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/stallwatch demo

test: $(VENV)/.dev
	$(VENV)/bin/pytest -n 2

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The pin is for development only: the package itself takes any torch from 2.4 on.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet torch==2.13.0 -e .
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(VENV)/bin/pip install --quiet torch==2.13.0 -e '.[dev,transformers]'
	touch $@
