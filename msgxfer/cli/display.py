"""The benchmark's progress bar, table and plot."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgxfer.cli.errors import CommandError, describe
from msgxfer.cli.measure import Result
from msgxfer.cli.units import format_number, format_size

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


def print_table(title: str, results: Sequence[Result]) -> None:
    lines = [["size", "trips", "min us", "p50 us", "p90 us", "p99 us", "max us", "MB/s"]]
    for each in results:
        times = (each.min_us, each.p50_us, each.p90_us, each.p99_us, each.max_us)
        figures = map(format_number, (*times, each.bytes_per_second / 1e6))
        lines.append([format_size(each.nbytes), f"{each.round_trips:,}", *figures])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(title, end="\n\n")
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)))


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
    latency, bandwidth = figure.subplots(1, 2)
    for name in ("p50", "p90", "p99"):
        latency.plot(sizes, [getattr(each, f"{name}_us") for each in results], "o-", label=name)
    latency.set(ylabel="one-way time (us)", yscale="log")
    latency.legend()
    bandwidth.plot(sizes, [each.bytes_per_second / 1e6 for each in results], "o-")
    bandwidth.set(ylabel="bandwidth (MB/s)", ylim=0)
    for panel in (latency, bandwidth):
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, list(map(format_size, sizes)), rotation=45, ha="right")
        panel.grid(alpha=0.3)
    figure.suptitle(title)
