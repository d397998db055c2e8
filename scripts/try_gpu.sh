#!/usr/bin/env bash
# Runs the GPU tests and then a GPU ping-pong in the Python environment that is there, and installs
# nothing. With --stand-in it runs the tests without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

MSGXFER_REQUIRE_COMPILE=1 "$python" setup.py --quiet build_ext --inplace
if [[ ${1:-} == --stand-in ]]; then
    exec "$python" -m pytest tests/gpu -ra
fi
"$python" -m pytest tests/gpu -ra --require-gpu
"$python" -m msgxfer bench --device cuda --sizes 4,64K,1M,16M,256M
