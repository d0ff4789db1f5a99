# Piper, which speaks the demo and test dialogues, needs onnxruntime, and that has no build for Python 3.15 yet.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
# papermill finds the python3 kernel, and the kernel finds python, on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests' models are small, so a process on each core beats threads.
PYTEST := OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
CONTEST_VERSIONS := torch==2.13.0 transformers==5.14.1 peft==0.19.1
CONTEST_PACKAGES := tools/contest_packages.txt
MATRIX_DIRECTORY ?= build/matrix
MATRIX_TARGETS := matrix-contest matrix-kaggle matrix-colab matrix-newest

# The demo's sizes and budgets suit 2 cores.
DEMO_ORDER_OPTIONS := -p BUDGET_S 250 -p EXAMPLE_ID 105 -p CONFIG "max_beam_width=4"
DEMO_SHAZAM_OPTIONS := -p BUDGET_S 60 -p VALIDATE True \
	-p CONFIG "member_count=3, hidden_dim=256, max_steps=100, max_rounds=1"

.PHONY: demo examples submission rehearse wheels lock bench gpu test matrix $(MATRIX_TARGETS) install

demo: install
	$(BIN)/python -m tools.fetch_models
	$(BIN)/python -m tools.make_demo
	$(BIN)/papermill find_the_order.ipynb out.ipynb --log-output --no-progress-bar $(DEMO_ORDER_OPTIONS)
	$(BIN)/papermill video_shazam.ipynb out_shazam.ipynb --log-output --no-progress-bar $(DEMO_SHAZAM_OPTIONS)
	test ! -f data/truth.npz || $(BIN)/python -m tools.score data/truth.npz submission.csv

examples: install
	$(BIN)/python -m tools.make_examples $(OPTIONS)

submission: install
	$(BIN)/python -m tools.pack $(PACK_OPTIONS) --datasets $(DATASETS) --models $(MODELS)

rehearse: submission
	$(BIN)/python -m tools.rehearse find_the_order $(OPTIONS)
	$(BIN)/python -m tools.rehearse video_shazam $(OPTIONS)

FOR_PYTHON ?= 3.13
FOR_PLATFORM ?= manylinux_2_28_x86_64
wheels: install
	$(BIN)/python -m tools.fetch_wheels --python $(FOR_PYTHON) --platform $(FOR_PLATFORM)

# Resolved for the oldest Python, so that one lock serves 3.12 to 3.14.
lock: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet offline_wheels/requirements.in --output-file offline_wheels/requirements.lock \
		--generate-hashes --python-version 3.12 --python-platform x86_64-manylinux_2_28 --no-header --no-annotate

bench: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m tools.bench $(OPTIONS)

gpu: install
	$(BIN)/python -m tools.bench_gpu $(OPTIONS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) $(OPTIONS)

# The tests on each platform's Python and libraries. The environments are kept, and share files through uv's cache.
matrix: $(MATRIX_TARGETS)

$(MATRIX_TARGETS): ENVIRONMENT = $(abspath $(MATRIX_DIRECTORY))/$*
$(MATRIX_TARGETS): PYTHON_VERSION = 3.13
$(MATRIX_TARGETS): EXTRAS = notebooks,tools,dev
matrix-contest: PACKAGES = $(CONTEST_VERSIONS) numpy==2.4.6 "scipy==1.18.*" "librosa==0.11.*"
matrix-kaggle: PACKAGES = torch==2.11.0 transformers==5.20.2
matrix-colab: PACKAGES = torch==2.14.1 transformers==5.24.1
matrix-newest: PACKAGES = --upgrade
matrix-newest: PYTHON_VERSION = 3.15
matrix-newest: EXTRAS = notebooks,dev
matrix-newest: PLUGINS = -p tests.without_piper

$(MATRIX_TARGETS): matrix-%: $(MATRIX_DIRECTORY)/uv/bin/uv
	test -x "$(ENVIRONMENT)/bin/python" || $< venv --quiet --python $(PYTHON_VERSION) "$(ENVIRONMENT)"
	$< pip install --quiet --python "$(ENVIRONMENT)" $(PACKAGES) -r $(CONTEST_PACKAGES) --editable ".[$(EXTRAS)]"
	$< pip freeze --python "$(ENVIRONMENT)" | grep -E "^(numpy|torch|transformers)=="
	PATH="$(ENVIRONMENT)/bin:$$PATH" $(PYTEST) $(PLUGINS) $(OPTIONS)

$(MATRIX_DIRECTORY)/uv/bin/uv:
	$(PYTHON) -m venv $(MATRIX_DIRECTORY)/uv
	$(MATRIX_DIRECTORY)/uv/bin/pip install --quiet uv

install: .venv/installed

.venv/installed: pyproject.toml $(CONTEST_PACKAGES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(CONTEST_VERSIONS) -r $(CONTEST_PACKAGES) --editable ".[notebooks,tools,dev]"
	touch $@
