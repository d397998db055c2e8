"""Measure latency and bandwidth by size, on this host or between two."""

import argparse
import asyncio
import json
import os
import secrets
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgxfer
from msgxfer.cli import display, echo_server
from msgxfer.cli.devices import array_module, parse_device
from msgxfer.cli.errors import CommandError
from msgxfer.cli.info import TRANSPORTS
from msgxfer.cli.measure import Result, measure
from msgxfer.cli.units import format_size, parse_seconds, parse_sizes

DEFAULT_SIZES = "8,1K,8K,64K,1M,8M,64M"
DEFAULT_SECONDS = 0.5
TOKEN_VARIABLE = "MSGXFER_TOKEN"
_STDOUT = Path("-")


@dataclass(frozen=True)
class Report:
    transport: str
    peer: str
    device: str
    server_device: str
    results: list[Result]

    @property
    def title(self) -> str:
        route = f"{self.device} to {self.server_device}"
        return f"One-way times over {self.transport} with {self.peer}, {route}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"With --listen and --connect, set {TOKEN_VARIABLE} to keep strangers out."
    where = parser.add_mutually_exclusive_group().add_argument
    where("--listen", metavar="ADDRESS", help="be the server, until interrupted")
    where("--connect", metavar="ADDRESS", help="be the client of a server that runs already")
    where(
        "--transport",
        choices=("auto", *TRANSPORTS),
        help="run both sides on this host, over this transport (default: auto)",
    )
    add = parser.add_argument
    add("--sizes", type=parse_sizes, help=f"array sizes in bytes (default: {DEFAULT_SIZES})")
    add("--seconds", type=parse_seconds, help=f"for each size (default: {DEFAULT_SECONDS})")
    add(
        "--device",
        type=parse_device,
        help="where this side keeps its arrays: cpu, cuda or cuda:N "
        "(default: cpu; a server follows its client)",
    )
    add("--spin", type=parse_seconds, metavar="SECONDS", help="the endpoint's `spin` option")
    add(
        "--json",
        nargs="?",
        type=Path,
        const=_STDOUT,
        metavar="FILE",
        help="write JSON to FILE, or with no FILE print it instead of the table",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the results (needs matplotlib)")


def run(args: argparse.Namespace) -> None:
    options: dict[str, Any] = {} if args.spin is None else {"spin": args.spin}
    if token := os.environ.get(TOKEN_VARIABLE):
        options["token"] = token
    array_module(args.device or "cpu")
    if args.listen is None:
        _run_client(args, options)
        return
    for name in ("sizes", "seconds", "json", "plot"):
        if getattr(args, name) is not None:
            raise CommandError(f"--{name} is the client's to choose; give it with --connect")
    asyncio.run(echo_server.serve(args.listen, args.device, options))


def _run_client(args: argparse.Namespace, options: dict[str, Any]) -> None:
    # What can be known to fail does so before the wait.
    for file in {args.json, args.plot} - {None, _STDOUT}:
        _check_writable(file)
    figure = args.plot and display.new_figure(args.plot)

    if args.connect is not None:
        report = asyncio.run(_measure_sizes(args.connect, args, options))
    else:
        options.setdefault("token", secrets.token_hex())
        with echo_server.in_second_process(args.transport or "auto", options) as address:
            report = asyncio.run(_measure_sizes(address, args, options))

    as_json = json.dumps(asdict(report), indent=2)
    if args.json == _STDOUT:
        print(as_json)
    else:
        display.print_table(report.title, report.results)
        if args.json:
            args.json.write_text(as_json + "\n")
    if figure:
        display.draw(figure, report.title, report.results)
        figure.savefig(args.plot)


def _check_writable(file: Path) -> None:
    if file.is_dir():
        raise CommandError(f"can't write {file}: it is a folder")
    if not file.parent.is_dir():
        raise CommandError(f"can't write {file}: there is no folder {file.parent}")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise CommandError(f"can't write {file}: permission denied")


async def _measure_sizes(address: str, args: argparse.Namespace, options: dict[str, Any]) -> Report:
    sizes = args.sizes or parse_sizes(DEFAULT_SIZES)
    device = args.device or "cpu"

    def show_progress(index: int, fraction: float) -> None:
        display.show_progress(format_size(sizes[index]), (index + fraction) / len(sizes))

    async with msgxfer.connect(address, **options) as endpoint:
        server_device = await echo_server.greet(endpoint, device)
        measure_size = partial(
            measure,
            endpoint,
            seconds=DEFAULT_SECONDS if args.seconds is None else args.seconds,
            device=device,
            asked_for=echo_server.device_to_ask_for(device, server_device),
        )
        try:
            results = [
                await measure_size(size, show_progress=partial(show_progress, index))
                for index, size in enumerate(sizes)
            ]
        finally:
            display.clear_progress()
        return Report(endpoint.transport, address, device, server_device, results)
