"""Compare msgxfer with its peers, and with its targets, on this machine."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import msgxfer
from msgxfer.cli.units import parse_seconds, parse_sizes

from . import (
    answer_streams,
    blocking_peers,
    crowds,
    dask_cluster,
    dask_comm,
    fan_in,
    gpu,
    halos,
    heartbeat,
    memory,
    messages,
    models,
    move,
    pingpong,
    pipes,
    publishing,
    queues,
    requests,
    small_arrays,
    spinning,
    stream,
    tables,
    timer,
    tls_stream,
    ucx_pingpong,
    vector_env,
)
from .contenders import PATHS
from .processes import UVLOOP_VARIABLE, MeasurementFailed
from .report import Row, print_rows
from .settings import Settings

SCENARIOS: dict[str, Callable[[Settings], Iterable[Row]]] = {
    "dict": small_arrays.run,
    "pipe": pipes.run,
    "vector-env": vector_env.run,
    "queues": queues.run_queues,
    "pools": queues.run_pools,
    "loaders": queues.run_loaders,
    "stream": stream.run,
    "tls-stream": tls_stream.run,
    "requests": requests.run,
    "answer-streams": answer_streams.run,
    "heartbeat": heartbeat.run,
    "model": models.run,
    "tables": tables.run,
    "publish": publishing.run,
    "halos": halos.run,
    "fan-in": fan_in.run,
    "crowds": crowds.run,
    "one-core": spinning.run_one_core,
    "slow-rate": spinning.run_slow_rate,
    "timer": timer.run,
    "move": move.run,
    "memory": memory.run,
    "ucx": ucx_pingpong.run,
    "gpu": gpu.run,
    "gpu-overhead": gpu.run_overhead,
    "dask-comm": dask_comm.run,
    "dask-move": dask_cluster.run_move,
    "dask-rechunk": dask_cluster.run_rechunk,
    "dask-tasks": dask_cluster.run_tasks,
}
PEERS = list(dict.fromkeys([*pingpong.PEERS, *blocking_peers.PEERS]))
PACKAGES = (
    "numpy",
    "torch",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "ucxx-cu12",
    "ucxx-cu13",
    "pyzmq",
    "distributed",
    "mpi4py",
    "mpich",
    "iceoryx2",
    "gymnasium",
    "faster-fifo",
    "grpcio",
    "pyarrow",
    "pandas",
    "uvloop",
)


def parse_arguments() -> argparse.Namespace:
    docs = {"pingpong": pingpong.__doc__, "messages": messages.__doc__}
    docs |= {n: run.__doc__ or sys.modules[run.__module__].__doc__ for n, run in SCENARIOS.items()}
    listing = "\n".join(f"  {name:<14}{str(doc).splitlines()[0]}" for name, doc in docs.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    add("--quick", action="store_true", help="one short round instead of three")
    add("--path", choices=PATHS, help="only this path")
    add("--sizes", type=parse_sizes, default=pingpong.SIZES, help="for pingpong, as in 8,64K")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="for pingpong and messages")
    add("--rounds", type=int, help="default: 3")
    add("--seconds", type=parse_seconds, help="of timing, per figure and round (default: 0.25)")
    add("--uvloop", action="store_true", help="run every asyncio contender on uvloop")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw the pingpong times")
    args = parser.parse_args()
    args.scenarios = args.scenarios or list(docs)
    if unknown := [name for name in args.scenarios if name not in docs]:
        parser.error(f"no scenario {unknown[0]!r}; choose from {', '.join(docs)}")
    if args.plot and "pingpong" not in args.scenarios:
        parser.error("--plot needs the pingpong scenario")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for file in filter(None, (args.json, args.plot)):
        if not file.parent.is_dir():
            parser.error(f"can't write {file}: there is no such folder")
    return args


def describe_machine(loop: str) -> dict[str, Any]:
    installed = {each.name: each.version for each in metadata.distributions()}
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "loop": loop,
        # Figures from a tree that is only partly compiled are several times worse.
        "compiled modules": len(list(Path(msgxfer.__file__).parent.rglob("*.so"))),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def main() -> int:
    args = parse_arguments()
    if args.uvloop:
        os.environ[UVLOOP_VARIABLE] = "1"
    settings = Settings(
        paths=[args.path] if args.path else PATHS,
        sizes=args.sizes,
        rounds=args.rounds or (1 if args.quick else 3),
        seconds=args.seconds or (0.1 if args.quick else 0.25),
        peers=args.peers,
    )
    machine = describe_machine("uvloop" if args.uvloop else "asyncio")
    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n", flush=True)

    times: pingpong.Times = {}
    message_times: messages.Times = {}

    def run_pingpong(settings: Settings) -> Iterable[Row]:
        times.update(pingpong.measure(settings))
        pingpong.print_times(times, settings.sizes)
        return pingpong.judge(times)

    def run_messages(settings: Settings) -> Iterable[Row]:
        message_times.update(messages.measure(settings))
        messages.print_times(message_times)
        return messages.judge(message_times, settings.paths)

    scenarios = {"pingpong": run_pingpong, "messages": run_messages, **SCENARIOS}
    rows, failed = [], []
    for name in args.scenarios:
        try:
            new_rows = list(scenarios[name](settings))
        except MeasurementFailed as error:
            print(f"{name} failed: {error}\n", file=sys.stderr)
            failed.append(name)
        else:
            if new_rows:
                print_rows(new_rows)
            rows += new_rows

    verdicts = [row.met for row in rows]
    summary = f"{verdicts.count(True)} targets met, {verdicts.count(False)} missed"
    print(summary + (f"; not measured: {', '.join(failed)}" if failed else ""))
    if args.json:
        results = {
            "machine": machine,
            "pingpong_us": times,
            "messages_us": message_times,
            "failed": failed,
        }
        args.json.write_text(json.dumps({**results, "rows": [r.to_json() for r in rows]}, indent=1))
    if args.plot and times:
        from . import plot

        plot.save(times, args.plot)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
