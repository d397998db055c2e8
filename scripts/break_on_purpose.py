"""Break each promise, and remove each wait of the GPU code, and see the tests fail.

    python scripts/break_on_purpose.py                  # all of breaks.toml
    python scripts/break_on_purpose.py promise-5 gpu    # only these groups
    python scripts/break_on_purpose.py --check          # only that each break still applies

It works on a temporary copy of the tree, and needs the test dependencies and the compiled core
built in place. It exits with 1 if a test survives its break, or if a break doesn't fit the source.
"""

import argparse
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.uncompiled import ROOT, copy_tree, run_python

GROUPS = tomllib.loads(Path(__file__).with_name("breaks.toml").read_text())


def misfit(change):
    path = ROOT / "msgxfer" / change["path"]
    count = path.read_text().count(change["old"]) if path.exists() else 0
    return None if count == 1 else f"{change['path']} has {count} of {change['old']!r}"


def run_tests(copy, group, names):
    number = group.removeprefix("promise-")
    pattern = "tests/gpu" if group == "gpu" else f"tests/conformance/test_promise_{number:0>2}_*.py"
    selection = " or ".join(f"({name})" for name in names)
    # Without -B, Python would trust cached bytecode whose source has the same size and second.
    command = (
        "-B",
        "-m",
        "pytest",
        "-xq",
        "-k",
        f"not uvloop and not blocking and not mixed and ({selection})",
    )
    files = sorted(copy.glob(pattern))
    return run_python(copy, *command, *files, MSGXFER_TEST_PATIENCE="5", CUDA_VISIBLE_DEVICES="")


def survivors(copy, group, change):
    path = copy / "msgxfer" / change["path"]
    source = path.read_text()
    path.write_text(source.replace(change["old"], change["new"]))
    try:
        codes = {name: run_tests(copy, group, [name]).returncode for name in change["tests"]}
    finally:
        path.write_text(source)
    failed = pytest.ExitCode.TESTS_FAILED
    return [f"{name} exited with {code}" for name, code in codes.items() if code != failed]


def catches_all(copy, group):
    changes = GROUPS[group]
    unbroken = run_tests(copy, group, [name for change in changes for name in change["tests"]])
    if unbroken.returncode:
        print(f"{group}: its tests fail with nothing broken:", unbroken.stdout, unbroken.stderr)
        return False
    all_caught = True
    for change in changes:
        problems = survivors(copy, group, change)
        print(f"{group}: {change['fault']}: {'; '.join(problems) or 'caught'}", flush=True)
        all_caught &= not problems
    return all_caught


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=list(GROUPS))
    parser.add_argument("--check", action="store_true", help="run no tests")
    arguments = parser.parse_args()
    if not set(arguments.groups) <= set(GROUPS):
        parser.error(f"the groups are {', '.join(GROUPS)}")
    changes = [change for group in arguments.groups for change in GROUPS[group]]
    if misfits := list(filter(None, map(misfit, changes))):
        sys.exit("\n".join(["These breaks no longer apply:", *misfits]))
    if arguments.check:
        return 0
    with tempfile.TemporaryDirectory(prefix="msgxfer-broken-") as directory:
        copy_tree(Path(directory))
        results = [catches_all(Path(directory), group) for group in arguments.groups]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
