PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test docs

demo: .venv/installed
	$(BIN)/regraft demo

test: .venv/installed-dev
	@command -v chromium chromium-browser google-chrome >/dev/null || $(MAKE) chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@

# The report and the server's page are tested in a real browser.
.PHONY: chromium
chromium:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -y -qq chromium fonts-noto-cjk; \
	else $(BIN)/playwright install chromium; fi
