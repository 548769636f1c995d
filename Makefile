# Each target sets up its own virtual environment in .venv first.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test tools lint clean

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/test.installed
	PATH="$$PATH:$(CURDIR)/.venv-tosa/bin" $(BIN)/python -m pytest -n 2 --dist loadfile

# Tests skip without these. TOSA's reference model pins an old NumPy, so it has an environment of its own.
tools: .venv/test.installed
	$(PYTHON) -m venv .venv-tosa
	.venv-tosa/bin/python -m pip install --quiet tosa-tools
	tests/device_sim/arm_root.sh $(BIN)/python

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .venv-tosa .venv-lowest build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/%.installed
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
