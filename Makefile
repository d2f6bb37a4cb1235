# Each target makes the virtual environment if there is none, and installs what it needs there. Settings:
#
#   make test PYTHON=python             use this interpreter as it is, and install nothing
#   make demo PIP_ARGS=torch==2.13.0    more arguments for pip, such as a version or an index
#   make test ARGS="-x -k cummax"       more arguments for pytest or the benchmark
#   make test WORKERS=2                 at most this many test processes
#   make demo VENV=env BASE=python3.12  where the environment goes, and what makes it

PYTHON =
PIP_ARGS =
ARGS =
VENV = .venv
BASE = python3
OLDEST_TORCH = 2.11

RUN = $(or $(PYTHON),$(VENV)/bin/python)
# The workers share one GPU, so there is one for each 4 GiB that is free.
WORKERS = $(shell $(RUN) -c 'from torch import cuda; \
	print(max(1, min(16, cuda.mem_get_info()[0] >> 32)) if cuda.is_available() else 8)')

.PHONY: demo test lint bench dist check-install test-versions test-oldest test-newest compile-newest venv
.NOTPARALLEL:

demo: needs-package
	$(RUN) -m tritongrad

test: needs-test
	OMP_NUM_THREADS=1 $(RUN) -m pytest -n auto --maxprocesses $(WORKERS) --dist loadgroup $(ARGS)

lint: needs-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

bench: needs-examples
	$(RUN) -m benchmarks run $(ARGS)

dist: needs-release
	rm -rf build dist
	$(RUN) -m build

check-install: dist
	BASE=$(BASE) bash .ci/check-install $(PIP_ARGS)

# On Linux, each torch from PyPI brings the Triton that it pins.
test-versions: test-oldest test-newest

test-oldest:
	$(MAKE) test PYTHON= VENV=.venv-oldest PIP_ARGS="torch~=$(OLDEST_TORCH).0"

test-newest:
	rm -f .venv-newest/.has-*
	$(MAKE) test PYTHON= VENV=.venv-newest PIP_ARGS="--upgrade torch"

# The newest Triton goes into a folder of its own, and compiles every kernel for each target. That needs no GPU.
compile-newest: needs-test
	$(RUN) -m pip install --quiet --upgrade --no-deps --target .venv-triton triton
	PYTHONPATH=.venv-triton $(MAKE) test TRITONGRAD_TEST_CASES=all ARGS="tests/ops/test_kernels.py -k ahead_of_time -rP"

ifeq ($(PYTHON),)
venv:
	@$(RUN) -m pip --version >/dev/null 2>&1 || { \
		echo "Making $(VENV)"; rm -f $(VENV)/bin/python* $(VENV)/.has-*; $(BASE) -m venv $(VENV); }

# needs-EXTRA installs the package with that extra. Its stamp is written last, so an interrupted install is resumed.
# A GPU build of torch brings its own Triton, which must stay. Any other build gets one for the interpreter.
needs-%: INSTALL = $(RUN) -m pip install -e ".$(filter-out [package],[$*])" $(PIP_ARGS)
needs-%: venv
	@wanted="$$(cksum <setup.cfg) $(PIP_ARGS)"; \
	if [ "$$(cat $(VENV)/.has-$* 2>/dev/null)" != "$$wanted" ]; then \
		$(INSTALL) && { $(RUN) -c "import tritongrad" || $(INSTALL) --force-reinstall; } && \
		{ $(RUN) -c "import triton" 2>/dev/null || $(RUN) -m pip install -e ".[triton]" $(PIP_ARGS); } && \
		echo "$$wanted" >$(VENV)/.has-$*; \
	fi
else
needs-%:
	@:
endif
