"""Who owns the memory of a payload, and whether the program can still reach it to change it."""

import sys
from collections import Counter
from typing import Any

import numpy as np

from msgxfer.arrays.memory import owner_of
from msgxfer.arrays.storages import StorageHold
from msgxfer.system import buffers
from msgxfer.system.intrinsics import has_exact_count


def unreachable(views: list[memoryview]) -> set[int]:
    """The ids of the objects behind those views whose memory nothing else refers to.

    Each view leads through a chain of owners to its memory. Where the chains account for every
    reference to every link, the program has none. Any memory that isn't understood is reachable.
    """
    links, references, chains = _trace(views)
    # These stay alive until the count is over, even if another thread drops them from the pool.
    blocks = buffers.pooled()
    references.update(id(block[0]) for block in blocks)
    reached: set[int] = set()
    for chain in chains:
        root = chain[-1]
        if type(links[root]) is not bytes and not (
            all(has_exact_count(links[key]) for key in chain)
            and all(_count_references(links, key) - _UNUSED == references[key] for key in chain)
            and all(_keeps_to_itself(links[key], key == root) for key in chain)
        ):
            reached.add(root)
    return {chain[0] for chain in chains if chain[-1] not in reached}


def holds_of(parts: list[Any]) -> list[StorageHold]:
    """Those that keep the memory of tensors among the parts valid."""
    holds = []
    for part in parts:
        for link in [part.obj] if type(part) is memoryview else getattr(part, "owners", ()):
            while link is not None and type(link) is not StorageHold:
                link = _next_link(link)
            if link is not None:
                holds.append(link)
    return holds


def _trace(views: list[memoryview]) -> tuple[dict[int, Any], Counter[int], list[list[int]]]:
    """By id: the links, and how many references to each are known. Then each view's chain."""
    links: dict[int, Any] = {}
    references: Counter[int] = Counter()
    chains: list[list[int]] = []
    for view in views:
        chain: list[int] = []
        link, is_new_reference = view.obj, True
        while link is not None:
            key = id(link)
            references[key] += is_new_reference
            is_new_reference = key not in links
            if is_new_reference:
                links[key] = link
            chain.append(key)
            link = _next_link(link)
        chains.append(chain)
    return links, references, chains


def _next_link(link: Any) -> Any:
    if type(link) is StorageHold:
        return link.storage
    owner = owner_of(link)
    return link.base if owner is None and isinstance(link, np.ndarray) else owner


def _keeps_to_itself(link: Any, is_root: bool) -> bool:
    if type(link) is StorageHold:
        return link.is_only_user()
    if not is_root or type(link) is bytearray or type(link).__name__ == "UntypedStorage":
        return True
    return isinstance(link, np.ndarray) and link.flags.owndata


def _count_references(links: dict[int, Any], key: int) -> int:
    return sys.getrefcount(links[key])


_UNUSED = _count_references({0: object()}, 0)
