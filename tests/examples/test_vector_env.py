from pathlib import Path

from tests.support.commands import output_of, run


def test_both_pipes_see_the_same_episode():
    output = output_of(run(Path(__file__).parents[2] / "examples/vector_env.py"))
    assert output.endswith("Both saw the same episode.\n")
