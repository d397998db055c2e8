"""Cases that can't be made with the oldest libraries, which `make test-pythons` installs."""

import pytest
from packaging.version import Version


def has(library, release):
    return Version(library.__version__) >= Version(release)


def needs(library, release, feature):
    reason = f"{feature} came in {library.__name__} {release}"
    return pytest.mark.skipif(not has(library, release), reason=reason)


def made_if(need, make):
    """A parameter that `make` returns, or a skipped one."""
    [is_too_old] = need.args
    return pytest.param(None if is_too_old else make(), marks=need)


def cases(names, needs_by_name):
    return [pytest.param(name, marks=needs_by_name.get(name, ())) for name in names]
