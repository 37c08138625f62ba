# Each target installs what it needs into VENV. `make test VENV=` uses the active environment as it is.
VENV = .venv
# The bundled Triton needs NumPy 1, which stops at Python 3.12.
PYTHON = $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' 2>/dev/null && echo $$p && break; done)
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
EXTRA = $(if $(HAS_GPU),rtx,cpu)
ENGINE = auto
A =
B =
WEIGHTS ?=
# How many processes run tests, each a module at a time. They outnumber the cores, since tests wait for servers.
JOBS = $(shell n=$$((3 * $$(nproc) / 2)); echo $$((n < $(MOST_JOBS) ? n : $(MOST_JOBS))))
# Each takes gigabytes, with its servers.
MOST_JOBS = 4

RUN = $(if $(VENV),$(VENV)/bin/)python
INSTALL = $(RUN) -m pip install --quiet --disable-pip-version-check --no-compile
installed = $(if $(VENV),$(VENV)/installed-$(1))

# The tests of the deployment files run programs that pip does not have. Without micromamba, they look on PATH.
TOOLS = $(if $(shell command -v micromamba),$(HOME)/.cache/matchserve-tests/tools/installed)

# Paths reach the commands through the environment, so that neither make nor the shell interprets them.
unexport A B WEIGHTS
export GIVEN_A := $(value A)
export GIVEN_B := $(value B)
export GIVEN_WEIGHTS := $(value WEIGHTS)

# Containers often set this. Then each of the tests' hundreds of processes would compile all that it imports, afresh.
ifdef PYTHONDONTWRITEBYTECODE
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/out/bytecode
endif

.PHONY: dev tools demo test test-gpu test-soak lint benchmark benchmark-superglue benchmark-lightglue benchmark-pairs
.PHONY: benchmark-scatter benchmark-presets benchmark-reconstruction benchmark-overload
.PHONY: benchmark-in-process benchmark-batching
.NOTPARALLEL:

dev: $(call installed,dev) tools

tools: $(TOOLS)

demo: $(call installed,$(EXTRA))
	@$(RUN) scripts/demo.py --a="$$GIVEN_A" --b="$$GIVEN_B" --weights="$$GIVEN_WEIGHTS" --engine=$(ENGINE)

test: dev
	$(RUN) -m pytest -n $(JOBS) $(ARGS)

test-gpu: MOST_JOBS = 6
test-gpu: $(call installed,dev)
	$(RUN) -m pytest -n $(JOBS) -m 'gpu and not alone' -raP $(ARGS)

test-soak: $(call installed,dev)
	$(RUN) -m pytest -m alone -s $(ARGS)

lint: $(call installed,dev)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(if $(VENV),$(VENV)/bin/)lint-imports --no-cache
	$(RUN) -m mypy

# The last two would take hours on a CPU, or cannot run there.
benchmark: benchmark-superglue benchmark-lightglue benchmark-presets $(if $(HAS_GPU),benchmark-pairs benchmark-scatter)

weights = --weights="$${GIVEN_WEIGHTS:-$$($(RUN) tests/support/authors.py $(1))}"

benchmark-superglue: $(call installed,dev)
	$(RUN) benchmarks/comparison.py $(weights) $(ARGS)

benchmark-lightglue: $(call installed,dev)
	$(RUN) benchmarks/comparison.py --model=lightglue-disk $(call weights,lightglue-disk) $(ARGS)

benchmark-presets: $(call installed,dev)
	$(RUN) benchmarks/presets.py $(ARGS)

benchmark-in-process: $(call installed,dev)
	$(RUN) benchmarks/in_process.py $(ARGS)

benchmark-pairs: $(call installed,dev)
	$(RUN) benchmarks/pairs.py $(weights) $(ARGS)

benchmark-batching: $(call installed,dev)
	$(RUN) benchmarks/batching.py $(ARGS)

benchmark-scatter: $(call installed,dev)
	$(RUN) benchmarks/scatter.py

benchmark-overload: $(call installed,dev)
	$(RUN) benchmarks/overload.py "$${MATCHSERVE_TEST_DATA:-../shared/data}"/camera/drone-[ab].jpg $(ARGS)

benchmark-reconstruction: $(call installed,dev)
	$(RUN) benchmarks/reconstruction.py --data="$${MATCHSERVE_TEST_DATA:-../shared/data}" \
		--peer-weights="$$($(RUN) tests/support/authors.py lightglue-disk)" $(ARGS)

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --editable '.[$*]'
	@# Else a checkout named matchserve hides the package from scripts run in the folder above it.
	@echo "$$PWD/client" >"$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/matchserve-client.pth"
	@touch $@

%/tools/installed:
	micromamba create --quiet --yes --prefix "$(@D)" --channel conda-forge docker-compose grpcurl kustomize prometheus
	@touch "$@"

$(VENV)/bin/pip:
	$(or $(PYTHON),$(error matchserve needs Python 3.10, 3.11 or 3.12; install one, or name it with PYTHON=)) -m venv $(VENV)
