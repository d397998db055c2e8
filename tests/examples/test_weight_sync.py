from pathlib import Path

from tests.support.commands import output_of, run


def test_the_actors_give_the_learners_outputs():
    output = output_of(run(Path(__file__).parents[2] / "examples/weight_sync.py"))
    assert output.count(" of 20 steps.\n") == 3
    assert output.endswith("3 actors gave the learner's outputs, up to step 20.\n")
