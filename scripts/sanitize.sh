#!/bin/sh
# Builds the compiled core with AddressSanitizer in a temporary copy, and runs tests against it.
# It then fuzzes that build for FUZZ_SECONDS (60) on each target, unless that is 0.
#
#     PYTHON=.venv-test/bin/python scripts/sanitize.sh [pytest arguments]
#
# It needs GCC, atheris and the test requirements. Any report, from any process, fails the run.
set -eu

python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
root=$PWD
tar -c --exclude='*.so' --exclude=__pycache__ \
    msgxfer tests docs examples scripts setup.py pyproject.toml README.md |
    tar -x -C "$copy"
cd "$copy"

CC=gcc CFLAGS="-O1 -fsanitize=address -fno-omit-frame-pointer" LDFLAGS=-fsanitize=address \
    MSGXFER_NO_COMPILE='' MSGXFER_REQUIRE_COMPILE=1 "$python" setup.py --quiet build_ext --inplace

if [ $# -eq 0 ]; then
    # An impossible allocation draws a report of its own, so the tests that make one are left out.
    set -- tests/codec tests/protocol tests/security tests/transports \
        tests/faults/test_cancellation.py tests/faults/test_kills.py \
        -k "not ucx and not MemoryError and not memory_error"
fi

# Python's own allocator would hide overruns of small objects. Python never frees everything, so
# leaks aren't reported. The C++ library must be there at the start for extensions that throw.
preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
sanitized() {
    LD_PRELOAD="$preload" PYTHONMALLOC=malloc PYTHONPATH="$copy" MSGXFER_TEST_PATIENCE=300 \
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:log_path=$copy/report" \
        "$python" "$@"
}

status=0
ring=$(sanitized -c 'from msgxfer.transports.shm import _ring; print(_ring.__file__)')
grep -q __asan_report "$ring" || { echo "$ring is not the sanitized build" >&2; exit 1; }
sanitized -m pytest -q --timeout=600 "$@" || status=$?
for target in header records; do
    [ "${FUZZ_SECONDS:=60}" != 0 ] || break
    # GCC's sanitizer hides coverage from the fuzzer, so a run on the plain sources finds the inputs.
    set -- "$target" --seconds "$FUZZ_SECONDS" --corpus "$copy/corpus-$target"
    (cd "$root" && "$python" scripts/fuzz.py "$@") || status=$?
    (cd "$root" && export MSGXFER_FUZZ_COMPILED=1 && sanitized "$copy/scripts/fuzz.py" "$@") ||
        status=$?
done
if cat report.* 2>/dev/null; then
    exit 1
fi
exit $status
