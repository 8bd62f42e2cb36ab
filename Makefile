PYTHON ?= python3
VENV := .venv
# The tests that start few processes. They take about a minute.
QUICK := $(wildcard tests/test_*.py) $(addprefix tests/, analysis evidence replay source store torch traces \
	$(addprefix fixes/test_, advice.py edits.py setting_edits.py switching.py writing.py) \
	findings/test_worker_plan.py judge/test_judge.py record/test_timer.py script/test_step_finder.py tune/test_search.py)

.PHONY: demo test quick lint test-oldest test-newest

demo: $(VENV)/.demo
	$(VENV)/bin/stallwatch demo

test: $(VENV)/.dev
	$(VENV)/bin/pytest -n 2

quick: $(VENV)/.dev
	$(VENV)/bin/pytest -n 2 $(QUICK)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# These two each make a fresh environment of several GB, and so are no part of CI. uv installs it, as pip's search
# for versions that suit the oldest takes over ten minutes.
test-newest:
	$(PYTHON) -m venv --clear $(VENV)-newest
	$(VENV)-newest/bin/pip install --quiet uv
	$(VENV)-newest/bin/uv pip install --quiet --python $(VENV)-newest -e '.[dev,transformers]'
	$(VENV)-newest/bin/pytest -n 2

# Each lower bound in pyproject.toml becomes a pin. That old a TensorBoard and Lightning need two more.
test-oldest: PYTHON = python3.10
test-oldest:
	$(PYTHON) -m venv --clear $(VENV)-oldest
	sed -n '/^dependencies/,/^transformers/p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/' \
		> $(VENV)-oldest/pins.txt
	$(VENV)-oldest/bin/pip install --quiet uv
	$(VENV)-oldest/bin/uv pip install --quiet --python $(VENV)-oldest -r $(VENV)-oldest/pins.txt \
		'protobuf<4.24' 'setuptools<81' -e '.[dev,transformers]'
	$(VENV)-oldest/bin/pytest -n 2

# The pin is for development only: the package itself takes any torch from 2.4 on.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet torch==2.13.0 -e .
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(VENV)/bin/pip install --quiet torch==2.13.0 -e '.[dev,transformers]'
	touch $@
