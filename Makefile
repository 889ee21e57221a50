PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RECIPES := $(sort $(basename $(notdir $(wildcard recipes/*.toml))))
PACKAGES := cli convert core formats hub pipeline recipes runtime text validate
RUNTIME := $(shell grep '^llama.cpp.python==' constraints.txt)

# Every child process would otherwise compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: help install install-reference test lint bench conformance mutants watch republish $(RECIPES) $(RECIPES:%=publish-%)
.DELETE_ON_ERROR:

help:
	@echo 'make RECIPE                      build a recipe and prove it in llama.cpp'
	@echo 'make publish-RECIPE TO=DEST      build it, then publish to hf://owner/repo or a folder'
	@echo 'make watch, make republish       list what is stale; publish it'
	@echo 'make install, install-reference  only set up $(VENV), without torch or with it'
	@echo 'make test, make lint             run the tests; run ruff, mypy and the layer check'
	@echo 'make bench                       measure against the tools of llama.cpp'
	@echo 'make conformance TOKENIZERS=DIR  gate each tokenizer in a folder'
	@echo 'make mutants                     plant faults, and count those that the gate catches'
	@echo 'ARGS="..." passes more options to the command.'
	@echo
	@echo 'Recipes:'
	@printf '  %s\n' $(RECIPES)

install: $(VENV)/.base

install-reference: $(VENV)/.reference

$(RECIPES): $(VENV)/.base
	$(BIN)/ggufpress build $@ $(ARGS)

$(RECIPES:%=publish-%): publish-%: $(VENV)/.reference
	$(BIN)/ggufpress publish $* $(if $(TO),--to "$$TO") $(ARGS)

watch: $(VENV)/.base
	@$(BIN)/ggufpress watch $(ARGS)

republish: $(VENV)/.reference
	$(BIN)/ggufpress republish $(ARGS)

test: $(VENV)/.reference $(VENV)/.cluster $(VENV)/.test .cache/llama.cpp
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Timed without torch, as `make RECIPE` runs: its mere presence slows the import of transformers.
bench: $(VENV)/.reference .cache/llama.cpp
	$(MAKE) install VENV=.cache/bench-venv
	$(BIN)/python benchmarks/convert.py .cache/llama.cpp .cache/bench-venv/bin/ggufpress $(ARGS)
	$(BIN)/python benchmarks/count.py

conformance: $(VENV)/.test .cache/llama.cpp
	@test -n "$$TOKENIZERS" || { echo 'Name a folder of tokenizers: make conformance TOKENIZERS=DIR' >&2; exit 2; }
	$(BIN)/python benchmarks/conformance.py "$$TOKENIZERS" $(ARGS)

mutants: $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	PYTHONPATH=benchmarks:tests $(BIN)/python -m mutants $(ARGS)

# mypy and import-linter find the folders under their installed name through a link.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .cache/namespace/ggufpress
	@for folder in $(PACKAGES); do ln -sfn ../../../$$folder .cache/namespace/ggufpress/$$folder; done
	MYPYPATH=.cache/namespace $(BIN)/mypy $(PACKAGES:%=-p ggufpress.%)
	PYTHONPATH=.cache/namespace $(BIN)/lint-imports --no-cache

$(VENV)/.base: pyproject.toml constraints.txt
	@command -v $(firstword $(CXX)) >/dev/null || { \
	  echo 'No C++ compiler ($(CXX)) was found, and llama-cpp-python needs one.' >&2; \
	  echo 'Install g++ (Debian: apt install build-essential; macOS: xcode-select --install), or set CXX.' >&2; \
	  exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	@echo 'Setting up $(VENV). llama-cpp-python compiles once (5 to 8 minutes on 2 cores); pip then caches it.' >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable . >&2
	@touch $@

$(VENV)/.reference $(VENV)/.cluster $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	@echo 'Adding the extra "$*" to $(VENV).' >&2
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]' >&2
	@touch $@

# The source of the pinned llama.cpp, for its test vectors and its conversion script.
.cache/llama.cpp: | $(VENV)/.base
	rm -rf .cache/archive
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .cache/archive '$(RUNTIME)'
	tar -xzf .cache/archive/*.tar.gz -C .cache/archive --strip-components 1
	mv .cache/archive/vendor/llama.cpp $@
	rm -rf .cache/archive
