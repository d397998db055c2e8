"""The registrations in docs/types.md. Each is skipped without its library."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.commands import output_of, run

MANUAL = (Path(__file__).parents[2] / "docs/types.md").read_text()

CHECKS = {
    "pydantic": "sent = Job(name='a', retries=2); same = carry(sent) == sent",
    "PIL": """sent = Image.effect_noise((64, 48), 9).convert('RGB').quantize(9)
file = io.BytesIO(); sent.save(file, 'png'); sent = Image.open(file)
same = carry(sent).convert('RGBA').tobytes() == sent.convert('RGBA').tobytes()""",
    "polars": """sent = pl.DataFrame({'a': [1, None], 'b': ['x', 'y'], 'c': [[1.5], []]})
same = carry(sent).equals(sent)""",
    "transformers": """import torch
got = carry(CausalLMOutput(logits=torch.ones(2), hidden_states=(torch.zeros(1),)))
same = type(got) is CausalLMOutput and got[0].tolist() == [1, 1] and got.loss is None""",
}


@pytest.mark.parametrize("library", CHECKS)
def test_a_recipe(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} isn't installed")
    blocks = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    [recipe] = [each for each in blocks if re.search(rf"^(from|import) {library}\b", each, re.M)]
    start = "import io, msgxfer\ncarry = lambda x: msgxfer.deserialize(*msgxfer.serialize(x))"
    assert output_of(run("-c", f"{start}\n{recipe}\n{CHECKS[library]}\nprint(same)")) == "True\n"
