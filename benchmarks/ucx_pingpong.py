"""Median one-way time over ucx://, beside bare ucxx on the same lanes of UCX."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from msgxfer.cli.units import format_size

from .contenders import ours, ucxx_peers
from .echo import random_bytes, time_contender
from .report import Row
from .settings import Settings

TARGETS = {8: ("faster", 1), 64 << 20: ("at most", 1.15)}


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        peers = ucxx_peers(path)
        lanes = {name: peers[0].env[name] for name in ("UCX_NET_DEVICES", "UCX_TLS")}
        own = replace(ours("ucx"), env=lanes)
        sizes = {
            each.name: [size for size in settings.sizes if size <= each.largest_size]
            for each in [own, *peers]
        }
        medians = settings.interleave(
            {
                each.name: partial(
                    time_contender,
                    each,
                    [partial(random_bytes, size) for size in sizes[each.name]],
                    settings.seconds,
                )
                for each in [own, *peers]
            }
        )
        times = {name: dict(zip(sizes[name], medians[name], strict=True)) for name in sizes}
        for size, time in times.pop(own.name).items():
            best, name = min((each[size], name) for name, each in times.items() if size in each)
            work = f"ucx://, {path}, {format_size(size)}"
            goal, target = TARGETS.get(size, ("at most", None))
            yield Row(work, "us", time * 1e6, name, best * 1e6, goal, target)
