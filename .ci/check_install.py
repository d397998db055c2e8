"""Checks the installed package against a source tree: check_install.py SOURCE compiled|plain"""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgxfer


def modules(package, pattern):
    return {str(path.relative_to(package)).partition(".")[0] for path in package.rglob(pattern)}


source, compiled = Path(sys.argv[1], "msgxfer"), sys.argv[2] == "compiled"
installed = Path(msgxfer.__file__).parent
assert installed.is_relative_to(sys.prefix), installed
assert (installed / "py.typed").exists()
for pattern in ("*.py", "*.pyi"):
    assert modules(installed, pattern) == modules(source, pattern), pattern

core = modules(source, "*.pyx") | (modules(source, "*.pxd") & modules(source, "*.py"))
assert modules(installed, "*.so") == (core if compiled else set()), modules(installed, "*.so")

command = Path(sysconfig.get_path("scripts"), "msgxfer")
transports = json.loads(subprocess.check_output([command, "info", "--json"]))["transports"]
working = {name for name, result in transports.items() if result["works"]}
assert working == ({"shm", "tcp", "unix"} if compiled else {"tcp", "unix"}), transports

bench = [command, "bench", "--sizes", "8,1M", "--seconds", "0.05", "--json"]
chosen = json.loads(subprocess.check_output(bench))["transport"]
assert chosen == ("shm" if compiled else "tcp"), chosen
