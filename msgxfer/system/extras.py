"""Which of msgxfer's extras suits this machine's CUDA."""

import ctypes


def suited(extra: str) -> str:
    """For "cuda" or "ucx", the extra of this machine's CUDA, or of the newest if it has none."""
    major = _of_packages() or _of_driver()
    return f"{extra}{12 if major == 12 else 13}"


def _of_packages() -> int:
    from importlib import metadata  # Slow to import, and only an error needs it.

    # PyTorch and ucxx both depend on this, so they can't be installed for different versions.
    try:
        return int(metadata.version("cuda-bindings").partition(".")[0])
    except metadata.PackageNotFoundError:
        return 0


def _of_driver() -> int:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))  # Starts nothing.
    except OSError:
        return 0
    return version.value // 1000
