"""`msgxfer bench` with the first release at the other end, uncompiled and so over TCP."""

import json
import subprocess

import pytest

from tests.cli.bench import SERVER, SHORT_BENCH, report_of
from tests.support import commands
from tests.support.commands import complaint_of, output_of, run
from tests.support.uncompiled import ROOT


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The environment in which `python -m msgxfer` is that release."""
    try:
        archive = subprocess.check_output(["git", "archive", "3106cb5", "msgxfer"], cwd=ROOT)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("the first release is taken from git's history, which isn't here")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def test_an_old_server_echoes_every_message_and_is_not_streamed_to(first_release):
    with commands.server(*SERVER, **first_release) as (_, address):
        client = "--connect", f"tcp://{address}"
        assert "can't stream; upgrade it" in complaint_of(run(*SHORT_BENCH, *client, "--stream"))
        for message in ("array", "dict", "state-dict"):
            assert len(report_of(*client, "--message", message)["results"]) == 2


def test_an_old_client_is_served_and_its_json_is_part_of_the_new(first_release):
    with commands.server(*SERVER) as (_, address):
        client = "--connect", f"tcp://{address}"
        old = json.loads(output_of(run(*SHORT_BENCH, *client, "--json", **first_release)))
        new = report_of(*client)
    assert "mode" not in old
    for before, now in [(old, new), *zip(old["results"], new["results"], strict=True)]:
        assert {key: type(now[key]) for key in before} == {key: type(before[key]) for key in before}
