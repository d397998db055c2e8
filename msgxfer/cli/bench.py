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
from msgxfer.cli import display, ping_pong, server, stream, tls
from msgxfer.cli.devices import array_module, parse_device
from msgxfer.cli.errors import CommandError
from msgxfer.cli.info import TRANSPORTS
from msgxfer.cli.messages import KINDS, make_messages
from msgxfer.cli.trial import Trial
from msgxfer.cli.units import format_size, parse_seconds, parse_sizes
from msgxfer.options import allows_anyone_by_environment

DEFAULT_SIZES = "8,1K,8K,64K,1M,8M,64M"
DEFAULT_SECONDS = 0.5
DEFAULT_STREAM_SECONDS = 2  # A long link takes many round trips to fill.
TOKEN_VARIABLE = "MSGXFER_TOKEN"
_STDOUT = Path("-")


@dataclass(frozen=True)
class Report:
    transport: str
    peer: str
    device: str
    server_device: str
    mode: str
    message: str
    results: list[display.Result]

    @property
    def title(self) -> str:
        route = f"{self.device} to {self.server_device}"
        what = "Stream" if self.mode == "stream" else "One-way times"
        if self.message != "array":
            what += f" of {self.message}s"
        return f"{what} over {self.transport} with {self.peer}, {route}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Between hosts, set {TOKEN_VARIABLE} to the same secret on both, "
        "or MSGXFER_ALLOW_ANYONE=1 where --listen runs."
    )
    where = parser.add_mutually_exclusive_group().add_argument
    where("--listen", metavar="ADDRESS", help="be the server, until interrupted")
    where("--connect", metavar="ADDRESS", help="be the client of a server that runs already")
    where(
        "--transport",
        choices=("auto", *TRANSPORTS),
        help="run both sides on this host, over this transport (default: auto)",
    )
    add = parser.add_argument
    add(
        "--stream",
        action="store_true",
        default=None,
        help="send without waiting for replies, to see what the link carries (default: ping-pong)",
    )
    add(
        "--message",
        choices=KINDS,
        help="an array (the default), a dict of an array and changing scalars, "
        "or a dict of many arrays",
    )
    add("--sizes", type=parse_sizes, help=f"array bytes in a message (default: {DEFAULT_SIZES})")
    add(
        "--seconds",
        type=parse_seconds,
        help=f"for each size (default: {DEFAULT_SECONDS}, or {DEFAULT_STREAM_SECONDS} to stream)",
    )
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
    tls.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options: dict[str, Any] = {} if args.spin is None else {"spin": args.spin}
    if token := os.environ.get(TOKEN_VARIABLE):
        options["token"] = token
    array_module(args.device or "cpu")
    tls_settings = tls.TlsSettings.from_arguments(args)
    if args.listen is None:
        _run_client(args, options, tls_settings)
        return
    for name in ("stream", "message", "sizes", "seconds", "json", "plot", "tls-hostname"):
        if getattr(args, name.replace("-", "_")) is not None:
            raise CommandError(f"--{name} is the client's to choose; give it with --connect")
    try:
        options["allow_anyone"] = allows_anyone_by_environment()
    except ValueError as error:
        raise CommandError(str(error)) from None
    asyncio.run(server.serve(args.listen, args.device, options | tls_settings.server_options()))


def _run_client(
    args: argparse.Namespace, options: dict[str, Any], tls_settings: tls.TlsSettings
) -> None:
    # What can be known to fail does so before the wait.
    for file in {args.json, args.plot} - {None, _STDOUT}:
        _check_writable(file)
    figure = args.plot and display.new_figure(args.plot)

    if args.connect is not None:
        options |= tls_settings.client_options()
        report = asyncio.run(_measure_sizes(args.connect, args, options))
    else:
        options.setdefault("token", secrets.token_hex())
        server_tls, client_tls = tls_settings.for_both_sides()
        client_options = options | client_tls.client_options()
        with server.in_second_process(args.transport or "auto", options, server_tls) as address:
            report = asyncio.run(_measure_sizes(address, args, client_options))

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
    kind = args.message or "array"
    mode = "stream" if args.stream else "ping-pong"
    measure = stream.measure if args.stream else ping_pong.measure
    seconds = args.seconds
    if seconds is None:
        seconds = DEFAULT_STREAM_SECONDS if args.stream else DEFAULT_SECONDS

    def show_progress(index: int, fraction: float) -> None:
        display.show_progress(format_size(sizes[index]), (index + fraction) / len(sizes))

    async with msgxfer.connect(address, **options) as endpoint:
        server_device = await server.greet(endpoint, device, streaming=bool(args.stream))
        asked_for = server.device_to_ask_for(device, server_device)
        results: list[display.Result] = []
        try:
            for index, size in enumerate(sizes):
                show_progress(index, 0)
                messages = await make_messages(kind, size, device)
                progress = partial(show_progress, index)
                trial = Trial(endpoint, messages, size, seconds, asked_for, progress)
                results.append(await measure(trial))
        finally:
            display.clear_progress()
        return Report(endpoint.transport, address, device, server_device, mode, kind, results)
