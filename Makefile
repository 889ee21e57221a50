PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RECIPES := $(sort $(basename $(notdir $(wildcard recipes/*.toml))))
PACKAGES := calibrate cli convert core formats hub measure pipeline recipes reference runtime text validate
# `WHEELS=` takes nothing prebuilt from outside the package index, and so compiles llama.cpp.
WHEELS ?= yes
# On Linux, the torch on PyPI brings several GB of CUDA. Its maker has a build for the CPU here.
TORCH_WHEELS ?= $(if $(WHEELS),https://download.pytorch.org/whl/cpu/torch/)
INSTALL := $(BIN)/pip install --quiet --no-warn-conflicts --constraint constraints.txt
SET_UP := PIP_CONSTRAINT=constraints.txt $(BIN)/python -m ggufpress.cli.set_up
# What pyproject.toml requires, or what one of its extras adds, without the pin.
REQUIREMENTS := $(BIN)/python -c 'import sys, tomllib; \
  project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  listed = project["optional-dependencies"][sys.argv[1]] if sys.argv[1:] else project["dependencies"]; \
  print(*(line for line in listed if not line.startswith("llama-cpp-python")), sep="\n")'

# With a llama.cpp of your own, nothing is compiled.
ifdef RUNTIME
export GGUFPRESS_RUNTIME := $(RUNTIME)
endif
JUDGE := $(VENV)/.base $(if $(GGUFPRESS_RUNTIME),,$(VENV)/.llama)
# Its model is downloaded while llama.cpp compiles.
FIRST_RECIPE := $(firstword $(filter $(RECIPES),$(MAKECMDGOALS:publish-%=%)))

# Every child process would otherwise compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: help install install-reference test test-long real-models lint docs fuzz bench bench-quality conformance coverage configs mutants right-files sequences watch republish $(RECIPES) $(RECIPES:%=publish-%)
.DELETE_ON_ERROR:

help:
	@echo 'make RECIPE                      build a recipe and prove it in llama.cpp'
	@echo 'make publish-RECIPE TO=DEST      build it, then publish to hf://owner/repo or a folder'
	@echo 'make watch, make republish       list what is stale; publish it'
	@echo 'make install, install-reference  only set up $(VENV), without torch or with it'
	@echo 'make test, make lint             run the tests; run ruff, mypy and the layer check'
	@echo 'make test-long                   run the few tests that take a minute or so each'
	@echo 'make real-models                 build four real models, and do all that their cards offer'
	@echo 'make docs                        write the tables of options and recipe keys in the manual'
	@echo 'make bench                       measure against the tools of llama.cpp'
	@echo 'make bench-quality               measure KL against that of llama-quantize'
	@echo 'make conformance TOKENIZERS=DIR  gate each tokenizer in a folder'
	@echo 'make coverage                    prove a tiny model of every type, and write the table'
	@echo 'make configs ARGS=FILES          build a tiny random model under each published config.json'
	@echo 'make mutants                     plant faults, and count those that the gate catches'
	@echo 'make right-files                 validate right files that the tools of llama.cpp and peft made'
	@echo 'make sequences SEED=N            run random sequences of commands, and look for leaks and lost files'
	@echo 'make fuzz                        fuzz each of our parsers for ten minutes'
	@echo 'RUNTIME=DIR builds and judges with a llama.cpp of your own, and compiles nothing.'
	@echo 'ARGS="..." passes more options to the command.'
	@echo
	@echo 'Recipes:'
	@printf '  %s\n' $(RECIPES)

install: $(JUDGE)

install-reference: $(JUDGE) $(VENV)/.reference

$(RECIPES): $(JUDGE) $(VENV)/.reference
	$(BIN)/ggufpress build $@ $(ARGS)

$(RECIPES:%=publish-%): publish-%: $(JUDGE) $(VENV)/.reference
	$(BIN)/ggufpress publish $* $(if $(TO),--to "$$TO") $(ARGS)

watch: $(JUDGE)
	@$(BIN)/ggufpress watch $(ARGS)

republish: $(JUDGE) $(VENV)/.reference
	$(BIN)/ggufpress republish $(ARGS)

test test-long real-models: $(VENV)/.pin $(VENV)/.reference $(VENV)/.cluster $(VENV)/.test .cache/llama.cpp

test:
	$(BIN)/pytest -n 2 --dist loadfile -m 'not long and not real_models' $(ARGS)

test-long:
	$(BIN)/pytest -n 2 --dist loadfile -m long $(ARGS)

real-models:
	$(BIN)/pytest -v tests/pipeline/test_card_offers.py tests/pipeline/test_compare.py $(ARGS)

# Timed without torch: its mere presence slows the import of transformers.
bench: $(VENV)/.pin $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	$(MAKE) install VENV=.cache/bench-venv
	$(BIN)/python benchmarks/kernel_speed.py
	PYTHONPATH=tests $(BIN)/python benchmarks/ladder.py .cache/bench-venv/bin/ggufpress
	$(BIN)/python benchmarks/convert.py .cache/llama.cpp .cache/bench-venv/bin/ggufpress $(ARGS)
	$(BIN)/python benchmarks/count.py
	$(BIN)/python benchmarks/whole_job.py
	$(BIN)/python benchmarks/large_model.py
	PYTHONPATH=tests $(BIN)/python benchmarks/proof_memory.py

bench-quality: $(JUDGE) $(VENV)/.reference $(VENV)/.test $(VENV)/.bench .cache/llama.cpp
	$(BIN)/python benchmarks/quality.py $(ARGS)
	PYTHONPATH=tests $(BIN)/python benchmarks/calibration_memory.py

conformance: $(VENV)/.pin $(VENV)/.test .cache/llama.cpp
	@test -n "$$TOKENIZERS" || { echo 'Name a folder of tokenizers: make conformance TOKENIZERS=DIR' >&2; exit 2; }
	$(BIN)/python benchmarks/conformance.py "$$TOKENIZERS" $(ARGS)

mutants: $(VENV)/.pin $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	PYTHONPATH=benchmarks:tests $(BIN)/python -m mutants $(ARGS)

right-files: $(VENV)/.pin $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	PYTHONPATH=tests $(BIN)/python benchmarks/right_files.py $(ARGS)

coverage: $(VENV)/.pin $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	OMP_NUM_THREADS=1 PYTHONPATH=benchmarks:tests $(BIN)/python -m model_types $(ARGS)

configs: $(VENV)/.pin $(VENV)/.reference $(VENV)/.test .cache/llama.cpp
	PYTHONPATH=tests $(BIN)/python benchmarks/published_configs.py $(ARGS)

sequences: $(VENV)/.pin $(VENV)/.test
	SEQUENCES=$(or $(SEQUENCES),100) $(BIN)/pytest -s tests/pipeline/test_any_sequence.py $(ARGS)

fuzz: $(VENV)/.reference $(VENV)/.fuzz
	for parser in gguf safetensors pickle imatrix; do \
	  PYTHONPATH=tests $(BIN)/python benchmarks/fuzz.py $$parser -max_total_time=600 $(ARGS) || exit; done

docs: $(VENV)/.base
	$(BIN)/python docs/tables.py

# mypy and import-linter find the folders under their installed name through a link.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .cache/namespace/ggufpress
	@for folder in $(PACKAGES); do ln -sfn ../../../$$folder .cache/namespace/ggufpress/$$folder; done
	MYPYPATH=.cache/namespace $(BIN)/mypy $(PACKAGES:%=-p ggufpress.%)
	PYTHONPATH=.cache/namespace $(BIN)/lint-imports --no-cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11, 4) and "Python 3.11.4 or later is needed: set PYTHON.")'
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Setting up $(VENV).' >&2
	@$(REQUIREMENTS) > $@.txt
	@$(INSTALL) --requirement $@.txt >&2
	@$(INSTALL) --no-deps --editable . >&2
	@touch $@

# Any build of the pinned commit will do for a recipe. Tests and benchmarks need the package, which is compiled.
$(VENV)/.llama: $(if $(WHEELS),,$(VENV)/.pin) constraints.txt | $(VENV)/.base
	@$(if $(WHEELS),$(SET_UP) --fetch $(FIRST_RECIPE) >&2)
	@touch $@

$(VENV)/.pin: constraints.txt runtime/pin_build.cmake | $(VENV)/.base
	@$(SET_UP) $(FIRST_RECIPE) >&2
	@touch $@

$(VENV)/.reference $(VENV)/.cluster $(VENV)/.test $(VENV)/.lint $(VENV)/.bench $(VENV)/.fuzz: $(VENV)/.%: $(VENV)/.base
	@echo 'Adding the extra "$*" to $(VENV).' >&2
	@$(REQUIREMENTS) $* > $@.txt
	@if grep -q '^torch' $@.txt && [ -n '$(TORCH_WHEELS)' ]; then \
	  $(INSTALL) --no-deps --no-index --find-links '$(TORCH_WHEELS)' --timeout 5 --retries 0 torch 2>/dev/null || true; fi
	@$(INSTALL) --requirement $@.txt >&2
	@touch $@

# The source of the pinned llama.cpp, for its test vectors and its conversion script.
.cache/llama.cpp: | $(VENV)/.base
	@mkdir -p .cache
	$(BIN)/python -c 'from pathlib import Path; from ggufpress.runtime.archives import *; \
	  archive = download_pinned_source(Path(".cache")); \
	  unpack(archive, Path("$@.partial"), bool, within=PINNED_TREE); archive.unlink()'
	mv $@.partial $@
