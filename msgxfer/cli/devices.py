"""Arrays on the host or, through CuPy, on a GPU."""

import argparse
import importlib
import re
from typing import Any

from msgxfer.cli.errors import CommandError, describe
from msgxfer.gpu.cuda import why_no_cupy


def parse_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; use cpu, cuda or cuda:N")
    return text


def array_module(device: str) -> Any:
    """Return NumPy or CuPy, with `device` made current and shown to work."""
    if device == "cpu":
        return importlib.import_module("numpy")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise CommandError(f"{why_no_cupy()} ({describe(error)})") from error
    try:
        if index := device.partition(":")[2]:
            cupy.cuda.Device(int(index)).use()
        cupy.ndarray((1,), "uint8")
    except (RuntimeError, MemoryError, OverflowError) as error:
        raise CommandError(f"CuPy can't use {device}: {describe(error)}") from error
    return cupy


def to_host(array: Any) -> Any:
    return array.get() if hasattr(array, "__cuda_array_interface__") else array
