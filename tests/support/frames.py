"""The codec's steps as plain functions, each with no memory of earlier messages."""

from msgxfer.codec.plans import PlanReader
from msgxfer.codec.targets import target_in, target_on, with_current_gpu
from msgxfer.frames import Encoding, build, deserialize, serialize

__all__ = ["build", "deserialize", "encode", "make_target", "read_plan", "serialize"]


def encode(message, allow_pickle):
    return Encoding(allow_pickle).encode(message)


def read_plan(header):
    return PlanReader().read_plan(header)


def make_target(out, device):
    return with_current_gpu(target_on(device)) if out is None else target_in(out)
