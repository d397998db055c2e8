"""Fuzz the header decoder or the record parser with atheris (`pip install atheris`).

    python scripts/fuzz.py header|records [--seconds 60] [--corpus FOLDER] [FILE ...]

An input that raises anything but msgxfer's own refusals, hangs, or takes much memory is saved in
the current folder. Name such a file to run it again, and then turn it into a test.
MSGXFER_FUZZ_COMPILED=1 fuzzes the compiled modules, as `sanitize.sh` does, by mutating the corpus.
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import os
import sys
import tempfile
import types
import warnings
from importlib import machinery
from pathlib import Path

import atheris
import msgpack
import numpy as np

ROOT = Path(__file__).parents[1]
LARGEST_PAYLOAD = 2**16
IS_COMPILED = bool(os.environ.get("MSGXFER_FUZZ_COMPILED"))


def prefer_sources(folder):
    """Coverage can't see into compiled modules, so their sources are used where they exist."""
    if not Path(folder).is_relative_to(ROOT / "msgxfer"):
        raise ImportError
    sources = machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES
    extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
    return machinery.FileFinder(folder, sources, extensions)


sys.path.insert(0, str(ROOT))
if not IS_COMPILED:
    sys.path_hooks.insert(0, prefer_sources)
sys.modules.update(torch=None, cupy=None)

with atheris.instrument_imports(include=["msgxfer"]):
    import msgxfer
    from msgxfer.protocol.call_tags import answer_tag
    from msgxfer.protocol.inbox import Probe, Receive
    from msgxfer.protocol.session import Ending
    from msgxfer.sink import Copy
    from msgxfer.system.forks import Descriptors
    from msgxfer.transports.shm.moves import MoveChannel
    from msgxfer.transports.shm.segments import segment_of
    from tests.protocol import raw
    from tests.protocol.wires import MemoryWire, make_session
    from tests.support import frames
    from tests.support.frames import encode, make_target, read_plan

REFUSALS = (msgxfer.ProtocolError, msgxfer.SerializationError, msgxfer.DeviceError)
# Stands in for the doorbell, and has two segments for any MOVED record.
SEGMENTS = [segment_of(msgxfer.shared_empty(size, np.uint8)) for size in (64, 4096)]
DOORBELL = types.SimpleNamespace(
    take=lambda *_: Descriptors(os.dup(segment.descriptor) for segment in SEGMENTS)
)


@dataclasses.dataclass
class Point:
    x: object


def samples():
    msgxfer.register(Point)
    record = np.dtype([("a", ">i2", (2,)), ("b", [("c", "M8[s]")])], align=True)
    arrays = [np.zeros((2, 3), dtype, "F") for dtype in ("u1", ">f4", "U2", "m8[3D]", record)]
    values = [b"abc", bytearray(3), "text", 2**70, 1j, np.float32(1), {1, 2}, (1, [None]), Point(1)]
    values += [datetime.datetime.now(datetime.UTC), datetime.timedelta(1), np.ma.array([1.0])]
    values += [np.array([1, "a"], object), collections.OrderedDict(a=1), np.dtype("f4"), range(2)]
    for sample in [*arrays, *values, {"a": arrays, "b": Point(arrays[0])}]:
        with contextlib.suppress(msgxfer.SerializationError):
            header, frames = msgxfer.serialize(sample)
            yield header, b"".join(frames)


def header_seeds():
    return [len(header).to_bytes(2) + header + payload for header, payload in samples()]


def fuzz_header(data):
    """The input is the header's length, the header, and the start of the payload."""
    end = 2 + int.from_bytes(data[:2])
    header, payload = data[2:end], data[end:]
    with contextlib.suppress(*REFUSALS):
        msgxfer.deserialize(header, [payload])
    with contextlib.suppress(*REFUSALS):
        plan = read_plan(header)
        if plan.nbytes <= LARGEST_PAYLOAD:
            payload = memoryview(payload.ljust(plan.nbytes, b"\0"))[: plan.nbytes]
            sink = plan.new_sink(None)
            Copy([payload] if payload else [], sink).run()
            frames.build(sink, False)
            frames.build(plan.full_sink(header + payload, len(header)), False)
            shape, dtype, _ = plan.describe()
            assert shape is None or dtype is not None


def record_seeds():
    half = raw.message(b"1234", tag=b"\1", nbytes=8)
    streams = [raw.message(payload, header) for header, payload in samples()]
    streams += [half + raw.record(raw.CHUNK, body=b"5678"), half + raw.record(raw.WITHDRAW)]
    streams += [raw.offer(8, raw.array_header(8), b"\1") + raw.record(raw.RETRACT, b"\1")]
    for layout in ([1, [8], [1]], [1, [2, 4], [-16, 2]]):
        moved = raw.record(raw.MOVED, body=msgpack.packb([[0, 0, 32, *layout]]))
        streams.append(moved + raw.message(b"", raw.array_header(8, layout[1])))
    streams += [raw.record(raw.PULL, value=1), raw.record(raw.CREDIT, value=1)]
    streams += [b"".join(map(raw.record, range(raw.ASK, raw.END + 1)))]
    return [bytes([split, habits]) + s for s in streams for split, habits in [(255, 0), (9, 255)]]


def open_channels(context):
    return [MoveChannel(context, DOORBELL)]


def fuzz_records(data):
    """The input is the size of each read, bits that say what the user does, and the stream."""
    split, habits = data[:2].ljust(2, b"\0")
    wire = MemoryWire()
    wire.inward.in_flight += data[2:]
    session = make_session(wire, 3000, 0, channels=open_channels, max_message_size=LARGEST_PAYLOAD)
    session.requests.awaited.add(answer_tag(1))
    session.writer.send(b"", *encode(np.arange(3), False), None)
    guarded = np.zeros(24, np.uint8)
    wanted = [(b"\1", guarded[8:16]), (b"", None), (None, None)]
    receives = [
        Receive(tag, make_target(out, None))
        for bit, (tag, out) in enumerate(wanted)
        if habits >> bit & 1
    ]
    for receive in receives:
        session.inbox.post(receive)
    if habits & 8:
        session.inbox.probe(Probe(b"\2"))
    with contextlib.suppress(msgxfer.ProtocolError):
        while wire.inward.deliver(split + 1):
            reader, inbox, tag = session.reader, session.inbox, None if habits & 64 else b"\1"
            if reader.between_messages() and inbox.is_first_in_line(tag) and reader.read_prefix():
                target = make_target(guarded[8:16] if habits & 32 else None, None)
                if sink := reader.read_for(tag, target, 0):
                    build(sink)
            while session.write() | session.read() | take_messages(session, receives):
                pass
            if habits & 16 and receives and len(wire.inward.in_flight) % 3 == 0:
                session.cancel_receive(receives.pop(0))
    session.end(Ending(msgxfer.ConnectionLost, "the input is over"))
    assert not guarded[:8].any() and not guarded[16:].any()
    assert session.inbox.window.buffered >= 0


def take_messages(session, receives):
    ready = [r for r in receives if session.inbox.is_ready(r)]
    for receive in ready:
        receives.remove(receive)
        if receive.message is None or receive.refusal is not None:
            session.cancel_receive(receive)
            return True
        session.inbox.take(receive)
        build(receive.message.sink)
    return bool(ready)


def build(sink):
    with contextlib.suppress(msgxfer.SerializationError, msgxfer.DeviceError):
        frames.build(sink, False)


TARGETS = {"header": (fuzz_header, header_seeds), "records": (fuzz_records, record_seeds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("files", nargs="*", help="inputs to run again, in place of a search")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--corpus", type=Path, help="where to keep inputs from run to run")
    arguments = parser.parse_args()
    target, make_seeds = TARGETS[arguments.target]
    corpus = arguments.corpus or Path(tempfile.mkdtemp(prefix="msgxfer-corpus-"))
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(make_seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    warnings.simplefilter("error")
    limits = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-malloc_limit_mb=256"]
    # With no coverage to tell inputs apart, it would throw the corpus away.
    limits.append(f"-keep_seed={IS_COMPILED:d}")
    atheris.Setup([sys.argv[0], *limits, *(arguments.files or [str(corpus)])], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
