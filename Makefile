PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Where an NVIDIA driver is present, the install includes the TensorRT that suits it.
# `make CUDA=12` or `make CUDA=13` chooses for another machine's driver.
CUDA := $(shell sh deploy/cuda-for-driver)
GPU_EXTRA := $(if $(CUDA),tensorrt-cu$(CUDA))
DEV_EXTRA := $(if $(filter 12,$(CUDA)),dev-cu12,dev)
comma := ,
ifneq ($(filter-out 12 13,$(CUDA)),)
$(error CUDA is '$(CUDA)'. Give 12 or 13, or nothing to leave TensorRT out)
endif

.PHONY: demo install test quick lint reference site

demo: install
	$(BIN)/trtfleet demo

install: $(VENV)/.installed

# In the order of their names the slow files come early, and so neither core waits at the end.
# The third process uses the time in which the others wait for Ray.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# Files from most of the packages, which start no Ray and need no data.
QUICK_TESTS := tests/graphs tests/importing tests/records \
	tests/actors/test_meter.py tests/engines/test_inspection.py \
	tests/project/test_commands.py tests/project/test_docs.py tests/project/test_released_api.py \
	tests/quantize/test_arithmetic.py tests/quantize/test_placement.py \
	tests/recommender/test_catalogue.py tests/report/test_compare.py tests/report/test_decisions.py \
	tests/results/test_format_version_1.py tests/results/test_loading.py \
	tests/results/test_ranking.py tests/results/test_results_command.py \
	tests/search/test_campaign_file.py tests/search/test_choice.py tests/serving/test_capacity.py \
	tests/workloads/test_scoring.py tests/workloads/test_tasks.py

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(QUICK_TESTS) $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed
	$(BIN)/python docs/tools/reference.py

site: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"trtfleet needs Python 3.11 or later: make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.$(if $(GPU_EXTRA),[$(GPU_EXTRA)])'
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$(DEV_EXTRA)$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]'
	touch $@ $(VENV)/.installed
