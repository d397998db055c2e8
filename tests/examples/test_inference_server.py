import re
from pathlib import Path

from tests.support.commands import output_of, run


def test_every_request_is_answered_refused_or_given_up():
    output = output_of(run(Path(__file__).parents[2] / "examples/inference_server.py"))
    counts = re.match(r"8 got ValueError, (\d+) right, (\d+) timed out\n(\d+) batches", output)
    right, late, batches = map(int, counts.groups())
    assert right >= 352 and right + late == 392 and batches < right
