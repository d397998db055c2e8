"""A copy of the tree in which every module that has a plain source runs from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def copy_tree(copy, without_core=False):
    """`without_core` leaves nothing compiled, as an install without a compiler does."""
    for name in ["benchmarks", "msgxfer", "tests"]:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    for compiled in list(copy.rglob("*.so")):
        if without_core or compiled.with_name(compiled.name.partition(".")[0] + ".py").exists():
            compiled.unlink()


def run_python(copy, *arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy)} | environment,
        capture_output=True,
        text=True,
    )
