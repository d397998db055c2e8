#!/usr/bin/env bash
# Runs the GPU tests and then the GPU benchmark in the Python environment that is there, and installs
# nothing. With --stand-in it runs what needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

MSGXFER_REQUIRE_COMPILE=1 "$python" setup.py --quiet build_ext --inplace
required=--require-gpu
[[ ${1:-} == --stand-in ]] && required=
"$python" -m pytest tests/gpu -ra $required
"$python" -m benchmarks gpu-overhead gpu --rounds 1
