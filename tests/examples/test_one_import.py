from pathlib import Path

from tests.support.commands import output_of, run


def test_both_imports_give_the_same_result():
    output = output_of(run(Path(__file__).parents[2] / "examples/one_import.py"))
    assert output.endswith("Both found the bar in every frame.\n")
