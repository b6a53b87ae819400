PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: run setup test lint example site

run: setup
	$(BIN)/streamlit run app.py

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, with search and every public function: open build/site/README.html.
site: setup
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[site]"
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . build/site

# The saved report that the dashboard's first page opens.
example: setup
	$(BIN)/circuits report gpt2 --task ioi-abc --title "How GPT-2 finds the indirect object" -o circuits/dashboard/example.json
