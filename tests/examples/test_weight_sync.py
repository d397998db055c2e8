from pathlib import Path

from tests.support.commands import output_of, run


def test_the_workers_give_the_trainers_outputs():
    output = output_of(run(Path(__file__).parents[2] / "examples/weight_sync.py"))
    assert output.startswith("3 workers gave the trainer's outputs after each of 5 steps.")
