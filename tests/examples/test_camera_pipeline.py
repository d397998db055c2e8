from pathlib import Path

from tests.support.commands import output_of, run


def test_the_camera_pipeline_copies_no_frame():
    output = output_of(run(Path(__file__).parents[2] / "examples/camera_pipeline.py"))
    assert output.startswith("300 frames checked")
    assert output.endswith("300 of them not copied\n")
