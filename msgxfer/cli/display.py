"""The benchmark's progress bar, table and plot."""

import importlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgxfer.cli.errors import CommandError, describe
from msgxfer.cli.ping_pong import TRIPS_NEEDED, PingPongResult
from msgxfer.cli.stream import StreamResult
from msgxfer.cli.units import format_number, format_size

Result = PingPongResult | StreamResult

_BAR_WIDTH = 30
_CLEAR_LINE = "\r\x1b[K"


def show_progress(label: str, fraction: float) -> None:
    bar = "#" * round(fraction * _BAR_WIDTH)
    _write_to_terminal(f"{_CLEAR_LINE}[{bar:.<{_BAR_WIDTH}}] {fraction:4.0%}  {label}")


def clear_progress() -> None:
    _write_to_terminal(_CLEAR_LINE)


def _write_to_terminal(text: str) -> None:
    if sys.stderr.isatty():
        print(text, end="", file=sys.stderr, flush=True)


def _cells(result: Result) -> dict[str, str]:
    if isinstance(result, StreamResult):
        cells = {
            "messages": f"{result.messages:,}",
            "seconds": format_number(result.seconds),
            "messages/s": format_number(result.messages_per_second),
        }
    else:
        cells = {"trips": f"{result.round_trips:,}"}
        for name in ("min", "p50", "p90", "p99", "max"):
            value = result.supported(f"{name}_us")
            cells[f"{name} us"] = "-" if value is None else format_number(value)
    bandwidth = format_number(result.bytes_per_second / 1e6)
    return {"size": format_size(result.nbytes), **cells, "MB/s": bandwidth}


def print_table(title: str, results: Sequence[Result]) -> None:
    rows = list(map(_cells, results))
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(title, end="\n\n")
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)))
    # These are for a person, and would get in the way of a script that reads the table.
    if ping_pongs := [each for each in results if isinstance(each, PingPongResult)]:
        notes = "\nMB/s is with one message in flight. For what the link can carry, add --stream.\n"
        if any(each.too_few_trips_for for each in ping_pongs):
            needs = "p90 needs {p90_us:,} trips, and p99 {p99_us:,}".format(**TRIPS_NEEDED)
            notes += f"{needs}. To fill in a dash, raise --seconds.\n"
        sys.stdout.flush()
        _write_to_terminal(notes)


def new_figure(file: Path) -> Any:
    """Make an empty figure, having checked that it can be saved in the format of `file`."""
    try:
        figure = importlib.import_module("matplotlib.figure").Figure((10, 4), layout="constrained")
    except ImportError as error:
        raise CommandError(
            f"--plot needs matplotlib; install msgxfer's `plot` extra ({describe(error)})"
        ) from error
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise CommandError(f"can't tell the format of {file}; end its name in .png, .svg or .pdf")
    return figure


def draw(figure: Any, title: str, results: Sequence[Result]) -> None:
    results = sorted(results, key=lambda each: each.nbytes)
    sizes = [each.nbytes for each in results]
    left, bandwidth = figure.subplots(1, 2)
    if streams := [each for each in results if isinstance(each, StreamResult)]:
        left.plot(sizes, [each.messages_per_second for each in streams], "o-")
        left.set(ylabel="messages per second", yscale="log")
    else:
        _draw_latency(left, [each for each in results if isinstance(each, PingPongResult)])
    bandwidth.plot(sizes, [each.bytes_per_second / 1e6 for each in results], "o-")
    bandwidth.set(ylabel="bandwidth (MB/s)", ylim=0)
    for panel in (left, bandwidth):
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, list(map(format_size, sizes)), rotation=45, ha="right")
        panel.grid(alpha=0.3)
    figure.suptitle(title)


def _draw_latency(panel: Any, results: Sequence[PingPongResult]) -> None:
    for name in ("p50", "p90", "p99"):
        times = [each.supported(f"{name}_us") for each in results]
        if any(times):
            gapped = [time or math.nan for time in times]
            panel.plot([each.nbytes for each in results], gapped, "o-", label=name)
    panel.set(ylabel="one-way time (us)", yscale="log")
    panel.legend()
