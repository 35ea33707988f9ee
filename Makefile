# `make lab` opens the course and `make test` runs the tests. Each target installs its dependencies.

PYTHON ?= $(shell command -v python3 > /dev/null 2>&1 && echo python3 || echo python)
VENV ?= .venv
EXTRAS ?= frameworks,embeddings,dev
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := "$(BIN)/python" -m pip --disable-pip-version-check
PIP_INSTALL := $(PIP) install --quiet -c constraints.txt
UV_INSTALL := $(PIP_INSTALL) uv && "$(BIN)/python" -m uv pip install --quiet -c constraints.txt \
  --python "$(VENV)"
# uv is several times faster than pip, but it would ignore an index that is configured for pip.
INSTALLER ?= $(if $(shell $(PIP) config list | grep -E '\.(index-url|no-index)='),pip,uv)
install_packages = $(if $(filter uv,$(INSTALLER)),$(UV_INSTALL) $(1) ||) $(PIP_INSTALL) $(1)

# `make lab` installs no bytecode, so Python must cache the modules that it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-windows lint mutants notebooks

lab: $(VENV)/.lab
	"$(BIN)/python" -m retrylab start

test: $(VENV)/.test
	"$(BIN)/python" -m pytest -n auto --maxprocesses 4 $(ARGS)

test-windows: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" .ci/windows $(or $(ARGS),@.ci/portability.txt)

lint: $(VENV)/.test
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

mutants: $(VENV)/.test
	"$(BIN)/python" scripts/mutants.py $(ARGS)

notebooks: $(VENV)/.test
	"$(BIN)/python" scripts/notebooks.py run notebooks/*.ipynb notebooks/appendix/*.ipynb solutions/*.ipynb
	"$(BIN)/python" scripts/readme_picture.py

$(VENV)/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "retrylab needs Python 3.11 or newer. Set PYTHON, for example: make lab PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv "$(VENV)"
	@touch "$@"

$(VENV)/.lab: $(VENV)/.made pyproject.toml constraints.txt
	@echo "Installing retrylab and JupyterLab. The first installation can take a minute."
	@$(call install_packages,--no-compile -e .)
	@touch "$@"

$(VENV)/.test: $(VENV)/.made pyproject.toml constraints.txt
	@echo "Installing retrylab with the extras $(EXTRAS). The first installation takes a few minutes."
	@$(call install_packages,--compile -e ".[$(EXTRAS)]")
	@touch "$@" "$(VENV)/.lab"
