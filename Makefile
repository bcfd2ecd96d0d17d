PYTHON ?= python3
BIN := .venv/bin
WORK ?= demo/speed
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# Small images with plain defects, so that a CPU learns them in minutes.
DEMO_WHEELS := $(BIN)/xrayprep simulate --size 192 --defect-size 10 20 --contrast 25 50

.PHONY: demo test lint docs references speed gpu windows

# First a labelled dataset and a model from it; then a model of full-size wheels from sound ones alone.
demo: .venv/.demo
	$(DEMO_WHEELS) -o demo/small --count 600
	$(BIN)/xrayprep prepare demo/small -o demo/dataset --ratios 18:1:1 --copies 0
	$(BIN)/xrayprep train demo/dataset -o demo/run --time 45s --force
	$(BIN)/xrayprep simulate -o demo/sound --count 40 --sound-share 1
	$(BIN)/xrayprep train demo/sound -o demo/new-part --time 200s --force
	$(BIN)/xrayprep simulate -o demo/unseen --count 8 --seed 1
	$(BIN)/xrayprep detect demo/unseen --weights demo/new-part/best.safetensors -o demo/detections \
		> demo/detections.jsonl
	$(BIN)/xrayprep evaluate demo/unseen --weights demo/new-part/best.safetensors -o demo/scores
	@echo "Open demo/dataset/report.html, demo/scores/gallery.html and the pictures in demo/detections"

test: .venv/.dev
	$(BIN)/pytest -q -n auto

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to site/. A broken link or anchor fails the build.
docs: .venv/.dev
	$(BIN)/python tools/cli_reference.py build/cli.md
	$(BIN)/zensical build --clean --strict

# LabelMe is GPL and loads Qt, so the tests call it in an environment of its own.
references: .venv-labelme/.installed

# The script installs the peers into their own environment on first use.
speed: .venv/.dev
	$(BIN)/python benchmarks/speed.py $(WORK) --peers .venv-peers $(if $(NEU_DET),--neu-det $(NEU_DET))

# Needs a GPU. SETS are datasets to train on, and TRAIN holds flags for `xrayprep train`.
gpu: .venv/.dev
	$(BIN)/python benchmarks/gpu.py demo/gpu --yolo .venv-yolo --sets $(SETS) --train="$(TRAIN)"

# Needs Wine and micromamba; see docs/windows.md.
windows: .venv/.dev
	tools/test_under_wine.sh .venv-windows $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e ".[detector]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

.venv-labelme/.installed:
	$(PYTHON) -m venv .venv-labelme
	.venv-labelme/bin/python $(PIP_INSTALL) labelme==6.3.1 supervision==0.34.4
	touch $@
