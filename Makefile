PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run serve test lint test-slow test-neon test-bochs test-windows test-cuda

run: .venv/has-base
	$(BIN)/shoal run $(MODEL) --temperature 0 --max-tokens 60 \
		"What is the capital of France?" "Why is the sky blue?" "Name three kinds of fish." "Say hello in Spanish."

serve: .venv/has-base
	$(BIN)/shoal serve $(MODEL)

# Without bytecode files, each of the tests' subprocesses would compile Shoal again.
test: .venv/has-test .venv/training/is-ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
	PYTHONDONTWRITEBYTECODE= .venv/training/bin/python -m pytest -q tests/training/test_peers.py

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/has-test
	$(BIN)/pytest -q -m slow

test-neon:
	bash .ci/neon

test-bochs: .venv/has-test
	bash .ci/bochs

test-windows: .venv/has-test
	bash .ci/windows

test-cuda: .venv/has-test
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no NVIDIA GPU here")'
	$(BIN)/pytest -q -m '' -k 'cuda or triton or (torch and bf16)' tests/backends
	# transformers needs an older tokenizers than constraints.txt has, so it stays out of .venv.
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/peer transformers==5.27.1 'tokenizers==0.23.*' regex
	PYTHONPATH=build/peer $(BIN)/python -m benchmarks.cuda

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Shoal needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@

# transformers needs an older tokenizers than constraints.txt has. So it gets an environment that lies over .venv.
.venv/training/is-ready: .venv/has-test
	$(BIN)/python -m venv .venv/training
	$(BIN)/python -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' \
		> "$$(.venv/training/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/base.pth"
	.venv/training/bin/pip install --quiet lm-eval==0.4.13 'chardet>=7.8' peft==0.22.0 transformers==5.27.1
	@touch $@
