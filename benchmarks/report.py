"""Results, their targets, and the table that shows both."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from msgxfer.cli.units import format_number


@dataclass(frozen=True)
class Row:
    """One of msgxfer's figures, beside the figure that it is judged against."""

    work: str
    unit: str
    ours: float
    against: str = ""
    theirs: float | None = None
    # "faster" is theirs over ours; the others are ours over theirs, or ours alone without one.
    goal: Literal["faster", "at least", "at most"] = "faster"
    target: float | None = None

    @property
    def score(self) -> float:
        if self.theirs is None:
            return self.ours
        return self.theirs / self.ours if self.goal == "faster" else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        score = float(self.score)  # NumPy's own bool has no JSON form.
        return score <= self.target if self.goal == "at most" else score >= self.target

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "score": self.score, "met": self.met}


def print_table(lines: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in [lines[0], ["-" * width for width in widths], *lines[1:]]:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def print_rows(rows: Sequence[Row]) -> None:
    heading = ["Work", "msgxfer", "Against", "Its figure", "Ratio", "Target", "Result"]
    print_table([heading, *map(_cells, rows)])


def _cells(row: Row) -> list[str]:
    theirs = ratio = target = ""
    suffix = f" {row.unit}"
    if row.theirs is not None:
        theirs = format_number(row.theirs) + suffix
        suffix = "x faster" if row.goal == "faster" else "x"
        ratio = f"{row.score:.2f}{suffix}"
    if row.target is not None:
        target = f"{'<=' if row.goal == 'at most' else '>='} {row.target:g}{suffix}"
    ours = f"{row.ours:.3f}" if row.unit == "GiB" else format_number(row.ours)
    result = {True: "met", False: "MISSED", None: ""}[row.met]
    return [row.work, f"{ours} {row.unit}", row.against, theirs, ratio, target, result]
