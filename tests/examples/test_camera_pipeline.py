import re
from pathlib import Path

from tests.support.commands import output_of, run


def test_every_stage_gets_the_last_frame_and_the_slow_one_skips():
    output = output_of(run(Path(__file__).parents[2] / "examples/camera_pipeline.py"))
    assert "The display got to frame 60," in output
    assert int(re.search(r"The viewer got to frame 60, and skipped (\d+)", output)[1]) > 0
