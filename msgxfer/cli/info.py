"""Show which transports and array libraries work here, and why the others don't."""

import argparse
import asyncio
import importlib
import json
import logging
import os
import platform
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import msgxfer
from msgxfer.cli import compiled_core
from msgxfer.cli.devices import array_module
from msgxfer.cli.errors import CommandError, describe
from msgxfer.cli.server import loopback_address
from msgxfer.gpu import driver

TRANSPORTS = ("shm", "tcp", "unix", "ucx")
_TIME_LIMIT = 20
_PROBE_BYTES = 4 << 20  # Enough to take UCX, which carries only large frames.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Or UCX would listen on every interface.
    libraries: dict[str, Callable[[], str]] = {
        "numpy": _try_numpy,
        "ml_dtypes": _try_ml_dtypes,
        "torch": partial(_try_torch, "cpu"),
        "torch (GPU)": partial(_try_torch, "cuda"),
        "cupy": _try_cupy,
    }
    about = {
        "msgxfer": msgxfer.__version__,
        "python": platform.python_version(),
        "os": platform.platform(),
    }
    results = {
        "transports": {name: _attempt(partial(_try_transport, name)) for name in TRANSPORTS},
        "channels": {"gpu": _attempt(_try_gpu_channel)},
        "arrays": {name: _attempt(probe) for name, probe in libraries.items()},
    }
    has_shared_memory = results["transports"]["shm"]["works"]
    explanation = compiled_core.explain_if_missing(has_shared_memory=has_shared_memory)
    if args.json:
        core = {"works": not explanation, "detail": " ".join(explanation)}
        print(json.dumps({**about, "compiled_core": core, **results}, indent=2))
        return
    print("msgxfer {msgxfer}, Python {python}, {os}".format(**about))
    for section, outcomes in results.items():
        print(f"\n{section.capitalize()}")
        for name, outcome in outcomes.items():
            verdict = "works" if outcome["works"] else "no"
            print(f"  {name:<13}{verdict:<7}{outcome['detail']}".rstrip())
    if explanation:
        print("\nInstallation")
        for paragraph in explanation:
            print(
                textwrap.fill(
                    paragraph,
                    80,
                    initial_indent="  ",
                    subsequent_indent="    ",
                    break_on_hyphens=False,
                )
            )


def _attempt(probe: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"works": True, "detail": probe()}
    except Exception as error:  # A broken installation can raise anything.
        return {"works": False, "detail": describe(error)}


def _require_equal(equal: bool) -> None:
    if not equal:
        raise CommandError("the array arrived changed")


def _try_transport(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_bounce_array(loopback_address(name, folder)))
    return ""


async def _bounce_array(address: str) -> None:
    async def echo(endpoint: msgxfer.Endpoint) -> None:
        await endpoint.send(await endpoint.recv())

    array = np.arange(_PROBE_BYTES // 8)
    async with (
        asyncio.timeout(_TIME_LIMIT),
        msgxfer.listen(address, echo) as listener,
        msgxfer.connect(listener.address) as endpoint,
    ):
        await endpoint.send(array)
        _require_equal(np.array_equal(await endpoint.recv(), array))


def _try_gpu_channel() -> str:
    """Both ends are in this process. Between two, `stats.fallbacks` has the reason."""
    driver.started()
    logging.getLogger("msgxfer").setLevel(logging.ERROR)  # The table says the same.
    host = np.arange(_PROBE_BYTES // 8)
    try:
        array = _import("torch").from_numpy(host).to("cuda")
    except (CommandError, AssertionError, RuntimeError):  # It is missing, or is a CPU build.
        array = array_module("cuda").asarray(host)
    msgxfer.serialize(array)  # This waits for its stream.
    got = asyncio.run(_pass_on_gpu(array))
    _require_equal(bytes(msgxfer.serialize(got)[1][0]) == host.tobytes())
    return ""


async def _pass_on_gpu(array: Any) -> Any:
    async with (
        asyncio.timeout(_TIME_LIMIT),
        msgxfer.listen("shm://127.0.0.1:0") as listener,
        msgxfer.connect(listener.address) as near,
        await listener.accept() as far,
    ):
        got, _ = await asyncio.gather(far.recv(), near.send(array))
        if not near.stats.bytes_by_channel.get("gpu"):
            raise CommandError(near.stats.fallbacks["gpu"])
    return got


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise CommandError(f"not installed; `pip install {name}`") from None


def _through_codec(array: Any) -> None:
    copy = msgxfer.deserialize(*msgxfer.serialize(array))
    _require_equal(type(copy) is type(array) and copy.dtype == array.dtype)
    _require_equal(copy.tolist() == [1, 2, 3])


def _try_numpy() -> str:
    _through_codec(np.array([1, 2, 3]))
    return np.__version__


def _try_ml_dtypes() -> str:
    ml_dtypes = _import("ml_dtypes")
    _through_codec(np.array([1, 2, 3], ml_dtypes.bfloat16))
    return str(ml_dtypes.__version__)


def _try_torch(device: str) -> str:
    torch = _import("torch")
    _through_codec(torch.tensor([1, 2, 3], device=device))
    return str(torch.__version__)


def _try_cupy() -> str:
    cupy = array_module("cuda")
    _through_codec(cupy.asarray(np.array([1, 2, 3])))
    return f"{cupy.__version__}, GPUs: {cupy.cuda.runtime.getDeviceCount()}"
