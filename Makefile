PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/pip install --quiet --disable-pip-version-check
PYTEST = OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses=2
# Those that start many processes, or run whole models.
SLOW_TESTS = tests/cli tests/connectors tests/fuzz tests/manual tests/packaging tests/simulation tests/store/test_cluster.py
PROJECT = pyproject.toml setup.py ucm/base/version.py $(wildcard ucm/native/* ucm/speculation/native/*)
TYPED = build/typed/ucm
ENGINES = build/engines
ENGINE_PIP = install --quiet --disable-pip-version-check --no-compile
ENGINE_TESTS = env -u PYTHONDONTWRITEBYTECODE # or every server would compile its engine anew
ENGINE_OPTIONS = --confcutdir=tests/engines --timeout=900 # a first start compiles the whole engine

.PHONY: demo test test-slow test-engines test-vllm test-vllm-0.32 test-sglang lint faults sweep bench bench-vllm bench-peers gpu-check
.PHONY: wheels check-install

demo: $(VENV)/.ucm
	$(VENV)/bin/ucm demo

bench: $(VENV)/.ucm
	$(VENV)/bin/ucm bench

bench-peers: $(VENV)/.ucm
	$(VENV)/bin/python tools/compare

# In the environment that is active, since it must install nothing.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(OPTIONS)

wheels:
	tools/build_wheels.sh

check-install: wheels
	$(PYTHON) tools/check_install.py $(OPTIONS)

faults: $(VENV)/.ucm $(VENV)/.test
	$(VENV)/bin/python -m tests.simulation
	FUZZ_FACTOR=20 $(VENV)/bin/pytest --timeout=0 tests/fuzz

sweep: $(VENV)/.ucm
	OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)" $(VENV)/bin/python tools/model_sweep.py $(FAMILIES)

bench-vllm: $(ENGINES)/vllm/.ucm $(ENGINES)/lmcache/.installed
	$(ENGINE_TESTS) PYTHONPATH="$(CURDIR):$(CURDIR)/$(ENGINES)/lmcache" \
		$(ENGINES)/vllm/bin/python tools/vllm_figures.py $(CASES)

test: $(VENV)/.ucm $(VENV)/.test
	$(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS))

test-slow: $(VENV)/.ucm $(VENV)/.test
	$(PYTEST) $(SLOW_TESTS)

test-engines:
	$(MAKE) --jobs=2 --keep-going --output-sync=target test-vllm test-sglang test-vllm-0.32

test-vllm test-sglang: test-%: $(ENGINES)/%/.ucm
	$(ENGINE_TESTS) $(ENGINES)/$*/bin/pytest $(ENGINE_OPTIONS) tests/engines/$*

# The same environment, with the older vLLM in front of it.
test-vllm-0.32: $(ENGINES)/vllm/.ucm $(ENGINES)/vllm-0.32/.installed
	$(ENGINE_TESTS) PYTHONPATH="$(CURDIR)/$(ENGINES)/vllm-0.32" \
		$(ENGINES)/vllm/bin/pytest $(ENGINE_OPTIONS) tests/engines/vllm -m "not server"

# mypy and import-linter do not follow setuptools' package-dir, so they read a tree of links that has the installed layout.
lint: $(VENV)/.ucm $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/python tools/generate_proto.py --check
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	cp -rs "$(CURDIR)"/ucm/. "$(CURDIR)"/connectors "$(CURDIR)"/storage_backends $(TYPED)
	touch $(TYPED)/_native.py $(TYPED)/speculation/_native.py # import-linter sees no compiled module
	cd $(TYPED)/.. && "$(CURDIR)"/$(VENV)/bin/lint-imports --no-cache --no-logo "$(CURDIR)"/pyproject.toml
	cd $(TYPED)/.. && "$(CURDIR)"/$(VENV)/bin/mypy --config-file "$(CURDIR)"/pyproject.toml -p ucm

$(VENV)/.demo: requirements/demo.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/demo.txt
	touch $@

$(VENV)/.ucm: $(VENV)/.demo $(PROJECT)
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

# A CUDA build of torch brings the Triton that it needs, and that one stays.
$(VENV)/.test: $(VENV)/.demo requirements/test.txt requirements/gpu-code.txt
	$(PIP) -r requirements/test.txt
	$(PIP) --no-deps -r requirements/gpu-code.txt
	$(VENV)/bin/python -c "import triton" 2>/dev/null || $(PIP) triton==3.6.0
	touch $@

# Each engine's list is whole and pinned, without the packages that only a GPU needs. torch brings its own.
# vLLM would take torch's Triton for a CPU build of it.
$(ENGINES)/%/.installed: requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip $(ENGINE_PIP) $$(grep -E '^torch(vision)?==' $<)
	$(@D)/bin/pip $(ENGINE_PIP) --no-deps -r $<
	$(if $(filter vllm,$*),$(@D)/bin/pip uninstall --quiet --yes triton)
	touch $@

$(ENGINES)/vllm-0.32/.installed: $(ENGINES)/vllm/.installed
	$(ENGINES)/vllm/bin/pip $(ENGINE_PIP) --no-deps --upgrade --target $(@D) vllm==0.32.0
	touch $@

$(ENGINES)/lmcache/.installed: $(ENGINES)/vllm/.installed requirements/lmcache.txt
	$(ENGINES)/vllm/bin/pip $(ENGINE_PIP) --no-deps --upgrade --target $(@D) -r requirements/lmcache.txt
	touch $@

# All environments share the compiled modules, so they take turns to build them.
$(ENGINES)/%/.ucm: $(ENGINES)/%/.installed $(PROJECT)
	flock $(ENGINES) $(@D)/bin/pip $(ENGINE_PIP) --no-deps --no-build-isolation --editable .
	touch $@

.PRECIOUS: $(ENGINES)/%/.installed
