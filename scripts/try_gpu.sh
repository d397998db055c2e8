#!/usr/bin/env bash
# Runs the GPU tests and then the GPU benchmark in the Python environment that is there, and installs
# nothing. With --stand-in it runs what needs no GPU.
# It needs NumPy 2.1.3 or later, msgpack, Cython, setuptools, cuda-bindings, CuPy, pytest and
# pytest-asyncio 1.4. Tests that need more are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

MSGXFER_REQUIRE_COMPILE=1 "$python" setup.py --quiet build_ext --inplace
if [[ ${1:-} == --stand-in ]]; then
    export CUDA_VISIBLE_DEVICES=
    "$python" -m pytest tests/gpu -ra
else
    "$python" -m msgxfer info
    # The benchmark is worth having even if a test fails.
    "$python" -m pytest tests/gpu -ra --require-gpu || status=$?
fi
"$python" -m benchmarks gpu-overhead gpu --rounds 1
exit "${status:-0}"
