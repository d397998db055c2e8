"""The registrations in docs/types.md give what pickle gives."""

import dataclasses
import datetime as dt
import decimal
import io
import pickle
import re
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from tests.codec.support import through_serialize
from tests.support.commands import output_of, run

MANUAL = (Path(__file__).parents[2] / "docs/types.md").read_text()
RECIPES = [each for each in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "register" in each]


def follow(word, **modules):
    [recipe] = [each for each in RECIPES if word in each]
    names = {"msgxfer": msgxfer, "dataclasses": dataclasses, "np": np, "Namespace": Namespace}
    names |= {"__name__": __name__, **modules}
    exec(recipe, names)
    return names


def both(value):
    return through_serialize(value), pickle.loads(pickle.dumps(value))


def check_namespace():
    frame = follow("Namespace")["Frame"](np.arange(3), 0.5)
    assert repr(through_serialize(frame)) == repr(frame)
    got, wanted = both(Namespace(**{"a-b": (1, {2}), "self_": None}))
    assert got == wanted


def check_pydantic():
    import pydantic

    # Pickle finds a class by its name.
    globals().update(names := follow("pydantic", pydantic=pydantic))
    got, wanted = both(names["Job"](maxTokens=999, tools=[{"name": "a"}]))
    assert got == wanted and got.max_tokens == 999


def images():
    from PIL import Image, PngImagePlugin

    def reopened(image, form, **options):
        image.save(file := io.BytesIO(), form, **options)
        return Image.open(file)

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8))
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 300, 0x011B: 300, 0x0128: 2})
    text = PngImagePlugin.PngInfo()
    text.add_itxt("Title", "é", "fr", "Titre")
    yield from (photo.convert(mode) for mode in ("1", "L", "LA", "P", "I", "F", "CMYK", "RGBA"))
    yield from (reopened(photo, form, exif=exif) for form in ("jpeg", "png", "tiff", "webp"))
    yield reopened(photo.quantize(9), "png", transparency=2, pnginfo=text, dpi=(72, 72))
    yield reopened(photo, "gif", save_all=True, append_images=[photo.rotate(90)], duration=30)
    yield Image.new("I;16", (3, 0))


def check_pillow():
    from PIL import ImageOps

    follow("PIL")
    for image in images():
        got, wanted = both(image)
        assert (got.mode, got.size, got.getpalette()) == (
            image.mode,
            image.size,
            wanted.getpalette(),
        )
        assert (got.tobytes(), repr(got.info)) == (wanted.tobytes(), repr(wanted.info))
        if image.format in ("JPEG", "PNG", "WEBP") and "exif" in image.info:
            assert ImageOps.exif_transpose(got).size == (6, 9)


def check_polars():
    import polars as pl

    follow("polars")
    frame = pl.DataFrame(
        {
            "text": ["a text that is too long to be inline", None, "the secret of another row"],
            "enum": pl.Series(["b", None, "b"], dtype=pl.Enum(["z", "b"])),
            "category": pl.Series(["b", "a", None], dtype=pl.Categorical),
            "wide": pl.Series([2**100, None, 0], dtype=pl.Int128),
            "nested": [{"a": [1.5]}, None, {"a": []}],
            "exact": [decimal.Decimal("1.10"), None, None],
            "zoned": pl.Series([dt.datetime(2041, 7, 1)] * 3).dt.replace_time_zone("Europe/Madrid"),
            "nothing": [None] * 3,
            "": [b"a", None, b""],
        }
    )
    for sent in (frame, frame[:1], frame.clear(), pl.DataFrame()):
        got, wanted = both(sent)
        assert got.equals(wanted) and got.schema == wanted.schema
    header, parts = msgxfer.serialize(frame[:1])
    assert b"secret" not in b"".join([header, *parts])
    with pytest.raises(msgxfer.SerializationError, match="objects"):
        msgxfer.serialize(pl.DataFrame({"a": [object()]}))


def check_transformers():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    follow("transformers")
    config = GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=9, bos_token_id=0, eos_token_id=0)
    model, ids = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        got, wanted = both(model(ids, output_hidden_states=True))
        assert type(got) is type(wanted) and list(got) == list(wanted) and got.attentions is None
        for name in ("logits", "hidden_states"):
            torch.testing.assert_close(got[name], wanted[name], rtol=0, atol=0)
        # Its name depends on the release of transformers.
        [cache] = set(got) - {"logits", "hidden_states"}
        ours, pickles = (model(ids[:, :1], **{cache: each[cache]}).logits for each in (got, wanted))
        assert torch.equal(ours, pickles) and not torch.equal(ours, model(ids[:, :1]).logits)


CHECKS = [check_namespace, check_pydantic, check_pillow, check_polars, check_transformers]


@pytest.mark.parametrize("check", CHECKS)
def test_a_recipe(check):
    assert len(CHECKS) == len(RECIPES)
    # In a process of its own, since these libraries leave threads and descriptors behind.
    output_of(run("-c", f"import {__name__} as recipes; recipes.{check.__name__}()"))
