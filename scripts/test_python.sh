#!/usr/bin/env bash
# Usage: test_python.sh PYTHON [PYTEST OPTION...], from `make test-pythons`.
# Runs the conformance suite and the tests of threads on one Python. `oldest` is the oldest Python,
# with the oldest release of each library that pyproject.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$1
shift
uv=.venv-uv/bin/uv
python=.venv-python/bin/python

install() {
    MSGXFER_NO_COMPILE=1 $uv pip install --quiet --python $python "$@"
}

$uv venv --quiet --clear --no-project --python "${wanted/#oldest/3.11}" .venv-python
install "setuptools>=77" "Cython>=3.3" --editable ".[conformance,uvloop,pandas,pyarrow]"
MSGXFER_REQUIRE_COMPILE=1 $python setup.py --quiet build_ext --inplace
if [ "$wanted" = oldest ]; then
    # Only now, since the build needs NumPy 2.
    install --upgrade --resolution lowest-direct --requirements pyproject.toml \
        --extra uvloop --extra torch --extra pandas --extra pyarrow
fi

$python -VV
$python -m pytest tests/conformance tests/sync/test_threads.py tests/versions "$@"
