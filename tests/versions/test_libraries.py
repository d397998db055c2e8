"""Libraries that are too old, or that warn, or that replace Python's own threads."""

import tomllib
import warnings
from importlib.util import find_spec

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from msgxfer.system.versions import OLDEST
from tests.docs.pages import ROOT
from tests.support import commands

VALUES = {
    "torch": ("library.ones(3)", "2.3.1+cpu"),
    "pandas": ("library.Series([1.5])", "2.1.4"),
    "pyarrow": ("library.array([1.5])", "14.0.2"),
}


def test_the_extras_and_the_manual_name_the_oldest_releases():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    page = (ROOT / "docs" / "versions.md").read_text()
    for name, oldest in OLDEST.items():
        assert extras[name] == [f"{name}>={oldest}"]
        assert f"| {name} | {oldest} |" in page


@pytest.mark.parametrize("name", OLDEST)
def test_an_older_release_is_refused_by_name_in_both_directions(name):
    library = pytest.importorskip(name)
    value, version = VALUES[name]
    header, frames = msgxfer.serialize(eval(value, {"library": library}))
    code = f"""
import msgxfer, msgxfer.sync, {name} as library
library.__version__ = {version!r}
for call in (
    lambda: msgxfer.serialize({value}),
    lambda: msgxfer.deserialize({header!r}, {list(map(bytes, frames))!r}),
):
    try:
        call()
    except msgxfer.SerializationError as error:
        print(error)
first, second = msgxfer.sync.Pipe()
first.send({value})
print(second.recv().tolist() == {value}.tolist())
"""
    done = commands.run("-W", "ignore::FutureWarning", "-c", code)  # From torch 2.4's unpickling.
    sending, receiving, by_pickle = commands.output_of(done).splitlines()
    why = f"needs {name} {OLDEST[name]} or later, and this is {name} {version}"
    assert why in sending
    assert why in receiving
    assert by_pickle == "True"


def test_tied_arrays_arrive_where_warnings_are_errors():
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    with warnings.catch_warnings(action="error"):
        for copy in msgxfer.deserialize(*msgxfer.serialize([array, array[:]])):
            np.testing.assert_array_equal(copy, array, strict=True)


def test_a_warning_is_not_blamed_on_the_peer(monkeypatch):
    class Deprecated(type):
        def __call__(cls, *arguments, **options):
            warnings.warn("this is going away", DeprecationWarning, stacklevel=1)

    serialized = msgxfer.serialize(np.zeros(3, "U77"))
    monkeypatch.setattr(np, "dtype", Deprecated("dtype", (), {}))
    with pytest.raises(msgxfer.SerializationError, match="this is going away"):
        msgxfer.deserialize(*serialized)


def test_recv_into_an_inference_tensor():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        out = torch.zeros(3)
    with (
        sync.listen("127.0.0.1:0") as listener,
        sync.connect(listener.address) as ep,
        listener.accept(timeout=30) as peer,
    ):
        peer.send(torch.ones(3))
        assert ep.recv_into(out, timeout=30).tolist() == [1, 1, 1]


@pytest.mark.skipif(not find_spec("gevent"), reason="needs gevent")
@pytest.mark.parametrize("call", ["listen", "connect"])
def test_the_blocking_api_names_gevent(call):
    code = "from gevent import monkey; monkey.patch_all(); from msgxfer import sync"
    with commands.refusing_address() as address:
        complaint = commands.run("-c", f"{code}; sync.{call}({address!r})").stderr.splitlines()[-1]
    assert complaint.startswith("RuntimeError: msgxfer.sync needs")
    assert "gevent" in complaint
