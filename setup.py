"""Builds the compiled core. Everything else about the package is in pyproject.toml.

Two kinds of module are compiled: every `.pyx` file, and every other `.py` file with a `.pxd` beside
it. The second kind also runs uncompiled. A `.py` file beside a `.pyx` is its fallback, which
Python imports where there is no compiled module.

MSGXFER_NO_COMPILE=1       leaves the second kind uncompiled, for debugging and coverage.
MSGXFER_REQUIRE_COMPILE=1  fails where the C compiler does, instead of going on without the core.
"""

import hashlib
import os
import re
import threading
from pathlib import Path

import Cython
import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

PACKAGE = Path("msgxfer")
# Annotations are for mypy: a compiled module must accept just what the plain one accepts.
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
# Only tests and tracebacks look at a compiled function, and plain ones compile a quarter quicker.
DIRECTIVES["binding"] = False
# Otherwise a free-threaded Python turns its GIL back on at import.
DIRECTIVES["freethreading_compatible"] = True
# A `.pyx` file says `inline` where it pays, and the compiler's own choice is an eighth slower.
ALWAYS_INLINE = "-DCYTHON_INLINE=inline __attribute__((always_inline))"
OPTIMIZATION = {".py": ["-O2"], ".pyx": ["-O3", ALWAYS_INLINE]}
WARNINGS = ["-Werror=incompatible-pointer-types", "-Wno-unused-function"]
CYTHON_LOCK = threading.Lock()  # Modules build in threads, and Cython isn't thread-safe.


def is_set(variable):
    return os.environ.get(variable, "") not in ("", "0")


def find_extensions():
    sources = list(PACKAGE.rglob("*.pyx"))
    if not is_set("MSGXFER_NO_COMPILE"):
        typed = [path for path in PACKAGE.rglob("*.pxd") if path.with_suffix(".pyx") not in sources]
        sources += [path.with_suffix(".py") for path in typed]
    return [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path)],
            include_dirs=[str(path.parent), numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            # Debug information doubles the time to compile.
            extra_compile_args=["-g0", "-fno-plt", *WARNINGS, *OPTIMIZATION[path.suffix]],
        )
        for path in sorted(sources)
    ]


def add_with_cimports(path, found):
    """Cython's own dependency tree misses `from package cimport module`."""
    if path in found or not path.exists():
        return
    found.add(path)
    add_with_cimports(path.with_suffix(".pxd"), found)
    for origin, names in re.findall(r"^from ([\w.]+) cimport (.*)", path.read_text(), re.MULTILINE):
        for module in [origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))]:
            add_with_cimports(Path(*module.split(".")).with_suffix(".pxd"), found)


def fingerprint(extension):
    """Digest all that goes into a module. Unlike timestamps, this notices a restored file."""
    inputs = set()
    add_with_cimports(Path(*extension.sources), inputs)
    flags = [os.environ.get(name) for name in ("CC", "CFLAGS", "LDFLAGS")]
    digest = hashlib.sha256(repr([Cython.__version__, numpy.__version__, flags]).encode())
    for path in ["setup.py", *sorted(inputs), *sorted(PACKAGE.rglob("*.h"))]:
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
