"""The oldest releases of the optional libraries whose values travel. pyproject.toml agrees."""

import re
from functools import cache
from types import ModuleType

# Before 14.0.1, pyarrow unpickles an extension type that a stream names.
OLDEST = {"torch": "2.4", "pandas": "2.2", "pyarrow": "15"}


def why_too_old(library: ModuleType) -> str | None:
    name = library.__name__
    if name not in OLDEST or _release(library.__version__) >= _release(OLDEST[name]):
        return None
    return (
        f"msgxfer needs {name} {OLDEST[name]} or later, and this is {name} {library.__version__}. "
        f"Upgrade {name}"
    )


@cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
