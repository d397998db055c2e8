from pathlib import Path

from tests.support.commands import output_of, run


def test_the_camera_pipeline_copies_no_frame():
    output = output_of(run(Path(__file__).parents[2] / "examples/camera_pipeline.py"))
    assert "previews, up to frame 299\n300 frames checked" in output
    assert output.endswith("300 of them not copied\n")
