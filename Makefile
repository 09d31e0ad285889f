# Every target sets up what it needs in .venv, given only make and Python 3.11 to 3.14.
PYTHON ?= python3
BIN := .venv/bin
export UV_COMPILE_BYTECODE ?= 1
# uv installs torch many times faster than pip. pip is the fallback, for mirrors in its own config.
pip_install = $(BIN)/uv pip install --python $(BIN)/python -c constraints.txt -e $(1) \
	|| $(BIN)/python -m pip install -c constraints.txt -e $(1)

is_supported = import platform as p, sys; \
	at_least = lambda found, *wanted: tuple(map(int, (found or "0").split(".")[:2])) >= wanted; \
	linux = p.libc_ver()[0] == "glibc" and at_least(p.libc_ver()[1], 2, 28); \
	mac = p.machine() == "arm64" and at_least(p.mac_ver()[0], 14); \
	sys.exit(not (linux and p.machine() in ("x86_64", "aarch64") or mac))

.PHONY: install demo test test-bounds test-rest lint bench constraints

install: .venv/.installed

demo: install
	$(BIN)/freshrank demo

test: .venv/.installed-dev
	@$(BIN)/python -m compileall -q freshrank
	@$(BIN)/freshrank compile  # once, for all the processes that the tests start
	$(BIN)/python -m pytest -n 3 --dist worksteal $(addprefix --ignore=,$(LEFT_OUT))

# The core's tests, on kernels that raise IndexError where they would stray from an array.
# In one process, since each further one would compile the same kernels.
CORE_TESTS := $(addprefix tests/,core kernels models schema state)
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest $(CORE_TESTS)

# All the others, on the kernels that users get.
test-rest: LEFT_OUT := $(CORE_TESTS)
test-rest: test

# Each comparison, interleaved with its peers. Nothing else should run meanwhile.
bench: .venv/.installed-benchmarks
	$(BIN)/python -m benchmarks.ftrl_kernel
	$(BIN)/python -m benchmarks.replay_speed
	$(BIN)/python -m benchmarks.training_step --rounds 3
	$(BIN)/python -m benchmarks.trainers feed
	$(BIN)/python -m benchmarks.lists
	$(BIN)/python -m benchmarks.list_cost
	$(BIN)/python -m benchmarks.release
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.rekeying
	$(BIN)/python -m benchmarks.freshness --seconds 20 --backlog 20000 --loads 100 500 2000
	$(BIN)/python -m benchmarks.throughput --rounds 2
	$(BIN)/python -m benchmarks.throughput --feed --rounds 1 --models dfn+unirec
	$(BIN)/python -m benchmarks.memory

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pins whatever pyproject.toml has gained, for every platform, and keeps the other pins.
# A package that resolves twice keeps its lower version, which the oldest Python can install.
constraints: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt
	awk '{ split($$1, pin, "==") } !seen[pin[1]]++ { print $$1 }' constraints.txt > constraints.new
	mv constraints.new constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "freshrank needs Python 3.11 to 3.14, and $(PYTHON) is" \
			"$$($(PYTHON) --version 2>&1 | grep '^Python' || echo missing)." \
			"Install one and name it: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	@$(PYTHON) -c '$(is_supported)' || { \
		echo "freshrank needs Linux with glibc 2.28 or newer, or macOS 14 or newer with a Python" \
			"for Apple silicon. Elsewhere its dependencies cannot be installed; use the image" \
			"(docs/deployment.md)." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==0.14.0

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(call pip_install,.)
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(call pip_install,'.[dev]')
	@touch $@ .venv/.installed

.venv/.installed-benchmarks: pyproject.toml constraints.txt | $(BIN)/uv
	$(call pip_install,'.[benchmarks]')
	@touch $@ .venv/.installed
