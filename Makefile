PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
QUARTO := $(CURDIR)/.venv/quarto
export PATH := $(BIN):$(PATH)

.PHONY: demo setup test test-slurm lint export reference readme docs

demo: $(READY)  ## Train DFP on the built-in digits
	$(BIN)/dfp-train

setup: $(READY)  ## Make the development environment in .venv

$(READY): settings.ini constraints.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,onnx]'
	ln -sf nbdev-test $(BIN)/nbdev_test
	touch $@

test: $(READY)  ## Run the notebooks, then the tests
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-slurm: $(READY)  ## Sweep on a single-node SLURM; needs root and Debian's slurm-wlm
	$(BIN)/pytest -q -m slurm

lint: $(READY)  ## ruff on everything, mypy on the package
	$(BIN)/ruff check
	$(BIN)/mypy

export: $(READY)  ## Write dfp_nb/ from the notebooks
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

reference: $(READY)  ## Write the outputs of nbs/reference/ from the package
	PYTHONWARNINGS=ignore $(BIN)/nbdev-test --save --n-workers 0 nbs/reference
	$(BIN)/nbdev-clean --fname nbs/reference

# Without Quarto on PATH, nbdev would try to download it; conda-forge's is used instead.
define with_quarto
@if command -v quarto >/dev/null; then $(1); \
elif command -v micromamba >/dev/null; then \
  test -x $(QUARTO)/bin/quarto || micromamba create --quiet --yes -p $(QUARTO) -c conda-forge quarto; \
  micromamba run -p $(QUARTO) $(1); \
else echo 'This needs Quarto. Install it, or install micromamba.' >&2; exit 1; fi
endef

readme: $(READY)  ## Write README.md from nbs/index.ipynb, with its links made to start from the root
	$(call with_quarto,$(BIN)/nbdev-readme)
	perl -pi -e 's{\]\((?:\./)?([\w/]+\.(?:ipynb|png))}{](nbs/$$1}g' README.md

docs: reference  ## Build the site in _docs/, in one process: several would fight over Quarto's cache
	$(call with_quarto,$(BIN)/nbdev-docs --n-workers 1)
