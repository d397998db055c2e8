"""The ping-pong times as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from msgxfer.cli.units import format_number, format_size

from .contenders import ours_at_a_path
from .pingpong import RAW_MPI, Times

TITLES = {"host": "Same host", "tcp": "TCP on loopback"}
COLOURS = {
    "msgxfer": "#d55e00",
    RAW_MPI: "#777777",
    "ucxx": "#0072b2",
    "pyzmq": "#009e73",
    "Dask": "#cc79a7",
}


def save(times: Times, file: Path) -> None:
    """Draw a panel for each path and size, with each library at its best there."""
    sizes = sorted({size for path in times.values() for each in path.values() for size in each})
    figure = Figure(figsize=(2.6 * len(sizes) + 1, 1.9 * len(times) + 0.5), layout="constrained")
    figure.suptitle("Median one-way time in microseconds (shorter is better)")
    grid = figure.subplots(len(times), len(sizes), squeeze=False, sharey="row")
    for panels, (path, contenders) in zip(grid, times.items(), strict=True):
        for panel, size in zip(panels, sizes, strict=True):
            best = _best_by_library(contenders, size)
            bars = panel.barh(list(best), list(best.values()), color=[COLOURS[n] for n in best])
            panel.bar_label(bars, list(map(format_number, best.values())), padding=3)
            panel.set(xlim=(0, 1.35 * max(best.values())), xticks=[])
            panel.set_title(f"{TITLES[path]}, {format_size(size)}", fontsize=10, loc="left")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
    figure.savefig(file, dpi=120)


def _best_by_library(contenders: dict[str, dict[int, float]], size: int) -> dict[str, float]:
    figures = {name: each[size] for name, each in contenders.items() if size in each}
    figures.pop(ours_at_a_path().name, None)  # Or msgxfer would get the better of two tries.
    by_library = {
        library: [time for name, time in figures.items() if name.startswith(library)]
        for library in COLOURS
    }
    return {library: min(times) for library, times in by_library.items() if times}
