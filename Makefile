# Each target sets up the virtual environment that it needs, as .venv-NAME.
# Pass options with ARGS, as in `make test ARGS="-k close"` or `make bench ARGS="pingpong --quick"`.

PYTHON ?= python3
ARGS ?=
# Each is a version, which uv finds or downloads, a path, or `oldest`.
PYTHONS ?= 3.15 3.14t oldest

EXTRAS_demo :=
EXTRAS_test := [test,lint]
EXTRAS_bench := [bench]
EXTRAS_gpu := [test]

# CuPy compiles its kernels at run time, and a machine may have only NVIDIA's driver.
PACKAGES_gpu := "cupy-cuda13x[ctk]"

# Runs before every use, so that a module compiled earlier never hides an edit to its source.
compile = .venv-$(1)/bin/python setup.py --quiet build_ext --inplace

.PHONY: demo test test-all test-pythons test-gpu lint bench clean

demo: .venv-demo/ready
	$(call compile,demo)
	.venv-demo/bin/python examples/ping_pong.py $(ARGS)

test: .venv-test/ready
	MSGXFER_REQUIRE_COMPILE=1 $(call compile,test)
	.venv-test/bin/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-all:
	MSGXFER_TEST_EVERYTHING=1 $(MAKE) test

test-pythons: .venv-uv/ready
	for python in $(PYTHONS); do bash scripts/test_python.sh $$python $(ARGS) || exit; done

test-gpu: .venv-gpu/ready
	MSGXFER_REQUIRE_COMPILE=1 $(call compile,gpu)
	.venv-gpu/bin/python -m pytest tests/gpu --require-gpu $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache
	.venv-test/bin/python scripts/break_on_purpose.py --check

bench: .venv-bench/ready
	MSGXFER_REQUIRE_COMPILE=1 $(call compile,bench)
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-bench .venv-gpu .venv-uv .venv-python build dist *.egg-info
	find msgxfer -name '*.so' -delete

.venv-uv/ready:
	$(PYTHON) -m venv --clear .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv
	touch $@

# pip would compile in a folder that it throws away, so leave most of that to `compile`.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-$*
	MSGXFER_NO_COMPILE=1 .venv-$*/bin/python -m pip install --quiet \
		"setuptools>=77" "Cython>=3.3" --editable ".$(EXTRAS_$*)" $(PACKAGES_$*)
	touch $@
