"""Builds the compiled core. Everything else about the package is in pyproject.toml.

Two kinds of module are compiled: every `.pyx` file, and every `.py` file with a `.pxd` beside it.
The second kind also runs uncompiled.

MSGXFER_NO_COMPILE=1       leaves the second kind uncompiled, for debugging and coverage.
MSGXFER_REQUIRE_COMPILE=1  fails where the C compiler does, instead of going on without the core.
"""

import hashlib
import os
import threading
from pathlib import Path

import Cython
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

PACKAGE = Path("msgxfer")
# Annotations are for mypy: a compiled module must accept just what the plain one accepts.
DIRECTIVES = {"language_level": 3, "annotation_typing": False}
CYTHON_LOCK = threading.Lock()  # Modules build in threads, and Cython isn't thread-safe.


def is_set(variable):
    return os.environ.get(variable, "") not in ("", "0")


def find_extensions():
    sources = list(PACKAGE.rglob("*.pyx"))
    if not is_set("MSGXFER_NO_COMPILE"):
        sources += [path for path in PACKAGE.rglob("*.py") if path.with_suffix(".pxd").exists()]
    return [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path)],
            include_dirs=[str(path.parent)],
            extra_compile_args=["-g0"],  # Debug information doubles the time to compile.
        )
        for path in sorted(sources)
    ]


def fingerprint(extension):
    """Digest all that goes into a module. Unlike timestamps, this notices a restored file."""
    declarations = [path for end in ("pxd", "pxi", "h") for path in PACKAGE.rglob(f"*.{end}")]
    settings = [Cython.__version__, *(os.environ.get(name) for name in ("CC", "CFLAGS", "LDFLAGS"))]
    digest = hashlib.sha256(repr(settings).encode())
    for path in ["setup.py", *extension.sources, *sorted(declarations)]:
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def remove_modules(package, keep=()):
    for path in package.rglob("*.so"):
        if path not in keep:
            path.unlink()


class BuildCore(build_ext):
    """Leaves only modules built from today's source: Python prefers a stale one to a `.py`."""

    def build_extensions(self):
        self.force = True  # The fingerprints decide what is up to date.
        self.parallel = self.parallel or os.cpu_count()
        try:
            super().build_extensions()
        except (BaseError, CCompilerError) as error:
            if is_set("MSGXFER_REQUIRE_COMPILE"):
                raise
            self.warn(
                f"the compiled core can't be built ({error}), so shared memory is unavailable. "
                "Install a C compiler and Python's headers, then reinstall msgxfer."
            )
            self.extensions = []  # All or none: compiled modules call each other in C.
        built = [Path(self.get_ext_fullpath(extension.name)) for extension in self.extensions]
        remove_modules(Path(self.build_lib, PACKAGE), keep=built)

    def build_extension(self, extension):
        output = Path(self.get_ext_fullpath(extension.name))
        stamp = Path(self.build_temp, f"{extension.name}.fingerprint")
        wanted = fingerprint(extension)
        if output.exists() and stamp.exists() and stamp.read_text() == wanted:
            return
        output.unlink(missing_ok=True)
        with CYTHON_LOCK:
            [translated] = cythonize(
                [extension], build_dir=self.build_temp, compiler_directives=DIRECTIVES, force=True
            )
        translated._needs_stub = False  # setuptools expects this of every extension.
        super().build_extension(translated)
        stamp.write_text(wanted)

    def copy_extensions_to_source(self):
        remove_modules(PACKAGE)
        super().copy_extensions_to_source()


setup(ext_modules=find_extensions(), cmdclass={"build_ext": BuildCore})
