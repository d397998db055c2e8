#!/usr/bin/env bash
# Usage: test_python.sh PYTHON [PYTEST OPTION...], from `make test-pythons`.
# Runs the conformance suite and the tests of threads and event loops on one Python. `oldest` is the
# oldest Python, with the oldest release of each library that pyproject.toml allows, and also runs
# the codec's tests.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$1
shift
uv=.venv-uv/bin/uv
python=.venv-python/bin/python
suites=(tests/conformance tests/runtime tests/sync/test_threads.py tests/versions)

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
    # What the codec's tests need. pandas 2.2 itself fails on dateutil 4's time zones.
    $uv pip freeze --quiet --python $python | grep -E '^(numpy|pandas)==' >.venv-python/oldest.txt
    install --constraints .venv-python/oldest.txt "python-dateutil<3" \
        attrs hypothesis jax ml_dtypes msgspec pydantic scipy
    suites+=(tests/codec)
fi

$python -VV
$python -m pytest "${suites[@]}" "$@"
