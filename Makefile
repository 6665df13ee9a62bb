# uv provides the interpreter in .python-version. If it is missing, PYTHON installs it into .uv.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: install demo test lint bench

install: .venv/installed

# Run outside the checkout, where pyenv does not insist on the version in .python-version.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/mien demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/benchmarks.md says what DATA holds, and how to make PEER.
bench: install
	@test -d "$(DATA)" -a -x "$(PEER)" -a -f "$(YUNET)" || \
		{ echo "usage: make bench DATA=DIR PEER=PYTHON YUNET=FILE"; exit 1; }
	$(BIN)/python benchmarks/commands.py "$(DATA)/artphoto"
	$(BIN)/python benchmarks/predict.py "$(DATA)/face-boxes/val" "$(DATA)/emotion-clips" \
		"$(DATA)/face-media" --peer "$(PEER)" --yunet "$(YUNET)"
	$(BIN)/python benchmarks/latency.py "$(DATA)/face-media/two-heads-turning.mp4"
	$(BIN)/python benchmarks/ic_gan.py "$(DATA)/fer2013"
	$(BIN)/python benchmarks/convolution.py
	$(BIN)/python benchmarks/epoch.py "$(DATA)/fer2013"
	$(BIN)/python benchmarks/leakage.py "$(DATA)" "$(DATA)/fer2013" --peer "$(PEER)"
	$(BIN)/python benchmarks/frozen.py "$(DATA)/artphoto"
	$(BIN)/python benchmarks/clips.py "$(DATA)/emotion-clips"
	$(BIN)/python benchmarks/time_to_65.py "$(DATA)/fer2013"
