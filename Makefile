PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := $(CURDIR)/.venv-demo/bin
# Wheels only: a missing wheel fails at once, where a source build would take minutes.
INSTALL := -m pip install -q --only-binary :all:
# The tests start many Python processes, which reuse the bytecode that the first one writes.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow lint benchmark calibration

# The first and the last example are meant to be blocked: their exit code must be 1.
demo: .venv-demo/ready
	cd examples/sma_crossover && { "$(DEMO)/pytest" -q --overfit-report; test $$? -eq 1; }
	cd examples/four_ideas && "$(DEMO)/pytest" -q --overfit-report
	cd examples/replay_leak && { "$(DEMO)/pytest" -q --overfit-report; test $$? -eq 1; }

test: $(VENV)/ready
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/ready
	$(PYTEST) -m slow

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/peers
	$(BIN)/python -m benchmarks.speed

calibration: $(VENV)/peers
	$(BIN)/python -m benchmarks.calibration

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-demo
	"$(DEMO)/python" $(INSTALL) -e . --group demo
	touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python $(INSTALL) -e ".[html,onc,xlsx]" --group test --group lint
	touch $@

$(VENV)/peers: $(VENV)/ready
	$(BIN)/python $(INSTALL) --no-binary phacker --group benchmark
# RiskLabAI requires an older statsmodels, which its clustering does not use.
	$(BIN)/python $(INSTALL) --no-deps 'RiskLabAI>=3.2'
	touch $@
