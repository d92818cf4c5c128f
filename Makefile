PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/pip install --quiet --disable-pip-version-check
TYPED = build/typed/ucm

.PHONY: demo test lint bench

demo: $(VENV)/.ucm
	$(VENV)/bin/ucm demo

bench: $(VENV)/.ucm
	$(VENV)/bin/ucm bench

test: $(VENV)/.ucm $(VENV)/.test
	$(VENV)/bin/pytest

# mypy does not follow setuptools' package-dir, so it reads a tree of links that has the installed layout.
lint: $(VENV)/.ucm $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/python tools/generate_proto.py --check
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	cp -rs "$(CURDIR)"/ucm/. "$(CURDIR)"/connectors "$(CURDIR)"/storage_backends $(TYPED)
	cd $(TYPED)/.. && "$(CURDIR)"/$(VENV)/bin/mypy --config-file "$(CURDIR)"/pyproject.toml -p ucm

$(VENV)/.demo: requirements/demo.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/demo.txt
	touch $@

$(VENV)/.ucm: $(VENV)/.demo pyproject.toml setup.py $(wildcard ucm/native/*)
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

# A CUDA build of torch brings the Triton that it needs, and that one stays.
$(VENV)/.test: $(VENV)/.demo requirements/test.txt requirements/gpu-code.txt
	$(PIP) -r requirements/test.txt
	$(PIP) --no-deps -r requirements/gpu-code.txt
	$(VENV)/bin/python -c "import triton" 2>/dev/null || $(PIP) triton==3.6.0
	touch $@
