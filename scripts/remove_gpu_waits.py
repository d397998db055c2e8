"""Remove each wait from the GPU code in turn, in a temporary copy of the tree, and see a test fail.

    python scripts/remove_gpu_waits.py        # all of them
    python scripts/remove_gpu_waits.py 1 4    # only these

The tests run on the stand-in. The script exits with 1 if a test survives, or if a replacement no
longer fits the source.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from break_promises import TESTS_FAILED, TESTS_PASSED, copy_tree


class Removal(NamedTuple):
    what: str
    path: str
    old: str
    new: str
    test: str


REMOVALS = [
    Removal(
        "the wait for the caller's stream",
        "gpu/gate.py",
        "event.synchronize()",
        "pass",
        "test_send_comes_after",
    ),
    Removal(
        "the wait for a message's other streams",
        "gpu/gate.py",
        "event.synchronize()",
        "event.synchronize(); break",
        "test_one_message_waits_for_each",
    ),
    Removal(
        "a copy's wait for its gate",
        "gpu/copies.py",
        "gate.then(self._submit)",
        "self._submit()",
        "test_recv_into_comes_after",
    ),
    Removal(
        "the wait for a copy's own stream",
        "gpu/copies.py",
        "self._stream.synchronize()",
        "pass",
        "test_a_large_array",
    ),
    Removal(
        "the wait for a stream-ordered allocation",
        "gpu/copies.py",
        "self._allocation_stream.synchronize()",
        "pass",
        "test_a_stream_ordered_allocator",
    ),
    Removal(
        "a cancelled call's wait for its running copy",
        "gpu/copies.py",
        "with self._running:\n            self.finish()",
        "self.finish()",
        "test_a_copy_that_is_running",
    ),
    Removal(
        "a piece's wait for its copy",
        "gpu/source.py",
        "if not copy.done:",
        "if False:",
        "test_a_large_array",
    ),
    Removal(
        "a device piece's wait for the gate",
        "gpu/source.py",
        "if not self._gate.done:",
        "if False:",
        "test_device_pieces",
    ),
    Removal(
        "a message's wait to begin",
        "gpu/source.py",
        "return self._gate.done",
        "return True",
        "test_a_running_kernel_holds_up_no_other_tag",
    ),
    Removal(
        "that wait, behind a host array",
        "frames.py",
        "lead_with_gate(parts, gate)",
        "pass",
        "test_a_running_kernel_holds_up_no_other_tag",
    ),
    Removal(
        "a receive's wait for its last copies",
        "gpu/sink.py",
        "return not self._copies",
        "return True",
        "test_recv_spares_freed_memory",
    ),
    Removal(
        "a receive's wait for room",
        "gpu/sink.py",
        "len(self._copies) < pinned.CHUNKS_IN_FLIGHT",
        "True",
        "test_a_receive_that_waits_for_a_kernel",
    ),
    Removal(
        "a device window's wait for the gate",
        "gpu/sink.py",
        " and self._gate.done",
        "",
        "test_device_pieces",
    ),
    Removal(
        "a device window's wait for earlier copies",
        "gpu/sink.py",
        "if window is not None and not self.settled():",
        "if False:",
        "test_device_windows_mix",
    ),
    Removal(
        "a new array's wait for its memory's last user",
        "codec/placement.py",
        "Gate(self._arrays.values())",
        "Gate([])",
        "test_recv_spares_freed_memory",
    ),
    Removal(
        "deserialize's wait for its last copies",
        "codec/placement.py",
        "while not sink.settled():",
        "while False:",
        "test_every_dtype_through_serialize",
    ),
    Removal(
        "a buffer's wait for its last user",
        "gpu/pinned.py",
        "weakref.finalize(loan, self._free.append, memory)",
        "self._free.append(memory)",
        "test_a_large_array",
    ),
    Removal(
        "CuPy's current stream",
        "gpu/cupy.py",
        "cupy.cuda.get_current_stream(obj.data.device_id).ptr",
        "0",
        "test_send_comes_after",
    ),
    Removal(
        "the stream of __cuda_array_interface__",
        "gpu/cupy.py",
        'interface.get("stream", api.get_current_stream(device).ptr)',
        "api.get_current_stream(device).ptr",
        "test_send_comes_after",
    ),
    Removal(
        "the stream that DLPack is told of",
        "gpu/cupy.py",
        "stream=stream.ptr, max_version",
        "stream=-1, max_version",
        "test_send_comes_after",
    ),
    Removal(
        "managed memory's wait on its own device",
        "gpu/cupy.py",
        "cupy.cuda.runtime.streamWaitEvent(stream.ptr, ready.ptr)",
        "pass",
        "test_managed_memory",
    ),
    Removal(
        "PyTorch's current stream",
        "gpu/torch.py",
        "stream=stream.cuda_stream",
        "stream=None",
        "test_pytorchs_stream",
    ),
    Removal(
        "CUDA itself, for a copy by the host",
        "gpu/copies.py",
        "runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, self._stream.ptr)",
        '__import__("ctypes").memmove(destination, source, nbytes)',
        "test_a_large_array",
    ),
]


def run_tests(copy: Path, names: list[str]) -> int:
    command = [sys.executable, "-B", "-m", "pytest", "tests/gpu", "-xq", "-k", " or ".join(names)]
    environment = os.environ | {"PYTHONPATH": str(copy), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True).returncode


def outcome_of(copy: Path, removal: Removal) -> str:
    path = copy / "msgxfer" / removal.path
    source = path.read_text()
    if source.count(removal.old) != 1:
        return f"no longer applies to {removal.path}"
    path.write_text(source.replace(removal.old, removal.new))
    try:
        code = run_tests(copy, [removal.test])
    finally:
        path.write_text(source)
    return {TESTS_FAILED: "caught", TESTS_PASSED: "SURVIVED"}.get(code, f"pytest gave {code}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER")
    by_number = dict(enumerate(REMOVALS, 1))
    numbers = parser.parse_args().numbers or list(by_number)
    if not set(numbers) <= set(by_number):
        parser.error(f"the removals are numbered 1 to {len(REMOVALS)}")
    all_caught = True
    with tempfile.TemporaryDirectory(prefix="msgxfer-gpu-") as directory:
        copy = Path(directory)
        copy_tree(copy)
        if run_tests(copy, [by_number[number].test for number in numbers]) != TESTS_PASSED:
            sys.exit("the tests fail with nothing removed: run pytest tests/gpu")
        for number in numbers:
            outcome = outcome_of(copy, by_number[number])
            print(f"{number:2}  {by_number[number].what}: {outcome}", flush=True)
            all_caught &= outcome == "caught"
    return 0 if all_caught else 1


if __name__ == "__main__":
    sys.exit(main())
