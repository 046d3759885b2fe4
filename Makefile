# `make serve ARGS="MODEL --quantization int8"` and `make test ARGS="-k prefix"` pass ARGS on.
VENV := .venv
PYTHON := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed
CLIENTS := $(VENV)/clients
EXTRAS := $(VENV)/extras
WORKERS ?= 2
KERNEL_SOURCES := $(shell find engine -name '*.cpp' -o -name '*.h' -o -name '*.hpp' -o -name '*.inc')

# The bundled Triton needs Python 3.11 or 3.12. Set BASE_PYTHON to choose one yourself.
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])
BASE_PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)

.PHONY: install serve test test-slow test-clients test-extras test-programs arm-programs test-gpu test-docker lint perf constraints

install: $(INSTALLED)

serve: $(INSTALLED)
	@exec $(VENV)/bin/upwell serve $(ARGS)

# A whole file goes to one worker, so that its fixtures are made once. Fault drills depend on time, and run alone.
test: SELECTION = -m 'not slow' --numprocesses $(WORKERS) --dist loadfile
test-slow: SELECTION = -m slow
test-slow: arm-programs
# The tests start hundreds of interpreters, and each would compile Upwell again.
test test-slow: export PYTHONDONTWRITEBYTECODE :=
test test-slow: $(INSTALLED) test-programs
	$(PYTHON) -m pytest --ignore=tests/gpu --ignore=tests/docker $(SELECTION) $(ARGS)

# Agent frameworks and other clients, against a real server. They have an environment of their own.
test-clients: $(CLIENTS)/.installed
	UPWELL_PYTHON=$(abspath $(PYTHON)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(CLIENTS)/bin/python -m pytest tests/clients $(ARGS)

$(CLIENTS)/.installed: tests/clients/install tests/clients/requirements.txt | $(INSTALLED)
	tests/clients/install $(PYTHON) $(CLIENTS)
	touch $@

# Exports from TensorFlow and timm, which serving must never need.
test-extras: $(EXTRAS)/.installed
	UPWELL_PYTHON=$(abspath $(PYTHON)) $(EXTRAS)/bin/python -m pytest tests/extras $(ARGS)

$(EXTRAS)/.installed: tests/extras/install tests/extras/requirements.txt | $(INSTALLED)
	tests/extras/install $(PYTHON) $(EXTRAS)
	touch $@

test-programs:
	.ci/install-programs curl redis-server java=default-jre-headless

arm-programs:
	.ci/install-programs qemu-aarch64=qemu-user aarch64-linux-gnu-g++=g++-aarch64-linux-gnu

test-gpu: $(INSTALLED)
	$(PYTHON) benchmarks/gpu_check.py --tiny --budget 7200 --out build/gpu-check -- $(ARGS)

test-docker: $(INSTALLED) test-programs
	docker/install-checkers
	$(PYTHON) -m pytest tests/docker $(ARGS)

# Every Triton model is a module named `model`, so mypy must take them one at a time.
lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	for file in model_repository/*/1/model.py docker/entrypoint.py; do $(VENV)/bin/mypy $$file || exit; done
	$(VENV)/bin/lint-imports

perf: $(INSTALLED)
	$(PYTHON) benchmarks/perf.py $(ARGS)

# Dropping a local version such as +cpu lets one pin serve torch's CPU and CUDA builds.
constraints:
	{ echo '# The tested versions. `make constraints` writes this file from .venv.'; \
	  $(PYTHON) -m pip freeze --exclude-editable --exclude setuptools | sed 's/+.*//'; } > constraints.txt

# pip is the last thing that venv writes, so a half-made environment is made again.
$(VENV)/bin/pip:
	$(or $(BASE_PYTHON),$(error Upwell needs Python 3.11 or 3.12: install one, or set BASE_PYTHON)) -m venv $(VENV)

# The extension is optional, so a failed build would otherwise leave the old one in use.
$(INSTALLED): pyproject.toml constraints.txt setup.py $(KERNEL_SOURCES) | $(VENV)/bin/pip
	find engine -name '*.so' -delete
	$(PYTHON) -m pip install --constraint constraints.txt --editable '.[server,export,dev]'
	touch $@
