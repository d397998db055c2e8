"""A CuPy and a driver whose calls cost next to nothing, for timing msgxfer's own share.

Their device memory is the host's, and work is done when it is queued. So it shows nothing about
ordering, which is the job of `stand_in`, and nothing about a card.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import pyximport


def load():
    """Compiles it on first use, which two processes must not do at once."""
    pyximport.install(build_dir=str(Path(__file__).parents[2] / "build" / "mock"))
    from tests.gpu import _free_cupy

    return _free_cupy


def install():
    sys.modules["cupy"] = load()
    sys.modules["cuda.bindings"] = SimpleNamespace(__version__="13.0.0")
    sys.modules["cuda.bindings.driver"] = load().bindings
    return sys.modules["cupy"]
