"""Break each promise on purpose, in a temporary copy of the tree, and see its tests fail.

    python scripts/break_promises.py        # every promise
    python scripts/break_promises.py 5 7    # only these

Run it with the test dependencies installed and the compiled core built in place. It exits with 1
if a test survives its break, or if a replacement no longer fits the source.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS_PASSED, TESTS_FAILED = 0, 1


@dataclass(frozen=True)
class Break:
    promise: int
    fault: str
    path: str
    old: str
    new: str
    # Parts of the names of this promise's tests. For each, some case must fail.
    tests: list[str]


BREAKS = [
    Break(
        1,
        "Fortran arrays are sent in C order",
        "arrays/base.py",
        "or not array.flags.f_contiguous else",
        "or True else",
        ["fortran_order_is_kept"],
    ),
    Break(
        1,
        "tuples arrive as lists",
        "codec/decoder.py",
        "            return items\n",
        "            return list(items)\n",
        ["plain_values_and_containers"],
    ),
    Break(
        1,
        "a chunk repeats its first bytes",
        "protocol/writer.py",
        "parts[0] = part[room:]",
        "parts[0] = part[:-room]",
        ["sizes_around_every_power_of_two", "shapes_each"],
    ),
    Break(
        2,
        "large arrays aren't aligned",
        "buffers.py",
        "ALIGNMENT = 64",
        "ALIGNMENT = 16",
        ["single_arrays_are_writable", "follow_odd_lengths"],
    ),
    Break(
        2,
        "memory in use is handed out again",
        "buffers.py",
        "== _UNUSED + 1",
        ">= _UNUSED",
        ["leaves_held_arrays"],
    ),
    Break(
        3,
        "send returns before its bytes have left",
        "endpoint.py",
        "while not outgoing.done:",
        "while False:",
        ["overwriting_right_after_send", "need_not_turn_its_loop"],
    ),
    Break(
        4,
        "a small send overtakes those that wait",
        "protocol/writer.py",
        " or outbox.queues",
        "",
        ["never_overtakes"],
    ),
    Break(
        4,
        "recv_any never gets ahead of a later recv",
        "protocol/inbox.py",
        "(tagged is None or wild[0].number < tagged[0].number)",
        "tagged is None",
        ["earliest_receive_is_served"],
    ),
    Break(
        4,
        "a new receive jumps the queue",
        "protocol/inbox.py",
        "if not (self._unpaired or self._messages or self._probes):",
        "if not self._messages:",
        ["later_receive_cant_take"],
    ),
    Break(
        5,
        "a cancelled receive drops its message",
        "protocol/inbox.py",
        "message.leave_out()\n        survivor =",
        "self._remove(message)\n            message = None\n        survivor =",
        ["up_to_the_one_in_which_it_lands", "times_out_mid_message", "already_waiting"],
    ),
    Break(
        5,
        "a cancelled recv_into keeps writing out",
        "protocol/inbox.py",
        "message.leave_out()\n        survivor =",
        "pass\n        survivor =",
        ["lets_go_of_out", "up_to_the_one_in_which_it_lands"],
    ),
    Break(
        5,
        "a message passes to the latest receive, not the next",
        "protocol/inbox.py",
        "for receive in sorted(receives, key=_age)]",
        "for receive in sorted(receives, key=_age)[::-1]]",
        ["cancelled_at_random"],
    ),
    Break(
        5,
        "a cancelled send keeps reading its array",
        "protocol/writer.py",
        'if self.backlog:\n            self.backlog = [b"".join',
        'if False:\n            self.backlog = [b"".join',
        ["cancelled_at_every_stage"],
    ),
    Break(
        5,
        "a partial message isn't withdrawn",
        "protocol/writer.py",
        "self._controls.add(records.WITHDRAW)",
        "pass",
        ["withdrawn_without_waiting", "keeps_its_place"],
    ),
    Break(
        6,
        "the receiver's limit is ignored",
        "options.py",
        "return min(int(value), MAX_SIZE)",
        "return MAX_SIZE",
        ["waits_past_the_limit", "never_reads and large", "across_tags"],
    ),
    Break(
        6,
        "overhead isn't counted",
        "protocol/records.py",
        "MESSAGE_OVERHEAD = 1024",
        "MESSAGE_OVERHEAD = 0",
        ["never_reads and none"],
    ),
    Break(
        6,
        "nothing goes unasked beyond the credit",
        "protocol/outbox.py",
        "if not self._blocked or self.credit < 0:",
        "if True:",
        ["send_first_dont_deadlock", "beyond_the_default_limit"],
    ),
    Break(
        6,
        "a new receive doesn't ask for what is blocked",
        "protocol/inbox.py",
        "if not self.peer_blocked:",
        "if True:",
        ["another_tag_is_backed_up", "probe_is_answered"],
    ),
    Break(
        7,
        "close doesn't wait for started sends",
        "closing.py",
        "return self._driver.session.has_said_everything() and self._driver.stream.is_flushed()",
        "return True",
        ["sends_already_started", "out_of_credit"],
    ),
    Break(
        7,
        "close doesn't wait for the peer's kernel",
        "transports/sockets.py",
        "return self.confirmed() == self.written",
        "return True",
        ["wakes_up_writing"],
    ),
    Break(
        7,
        "close doesn't refuse the peer's waiting sends",
        "protocol/session.py",
        "self.outbox.drop_all(ending.error)\n        # A last",
        "# A last",
        ["simultaneous_closes_with_blocked_sends"],
    ),
    Break(
        7,
        "close needs room that only the peer can make",
        "closing.py",
        "driver.stream.use_reserve()",
        "pass",
        ["needs_no_room"],
    ),
    Break(
        7,
        "close_timeout ignores progress",
        "closing.py",
        "            self._progress_at = monotonic()",
        "            pass",
        ["only_time_without_progress"],
    ),
    Break(
        8,
        "a death looks like a clean end",
        "driver.py",
        'self._lose(ConnectionLost, f"lost the',
        'self._lose(__import__("msgxfer").EndpointClosed, f"lost the',
        ["every_kind_of_waiter", "exit_without_close"],
    ),
    Break(
        8,
        "a death behind shared memory goes unseen",
        "transports/shm.py",
        "self.wire.peer_gone = True",
        "pass",
        ["every_kind_of_waiter", "reader_of_a_full_path"],
    ),
    Break(
        8,
        "TCP_USER_TIMEOUT drops a busy peer",
        "transports/tcp.py",
        "    idle, interval =",
        "    sock.setsockopt(6, socket.TCP_USER_TIMEOUT, int(peer_timeout * 1000))\n"
        "    idle, interval =",
        ["not_taken_for_dead"],
    ),
    Break(
        8,
        "a forked child keeps the socket",
        "forks.py",
        "in_child(sock, socket.socket.close)",
        "pass",
        ["forked_child"],
    ),
    Break(
        9,
        "work goes on for as long as there is any",
        "pacing.py",
        "_SLICE = 1e-3",
        "_SLICE = 500.0",
        [
            "long_send",
            "long_receive and not fresh",
            "fresh_memory",
            "tight_ping_pong",
            "tight_loops",
            "slow_consumer",
        ],
    ),
    Break(
        9,
        "a queued message is copied in one go",
        "receiver.py",
        "_FIRST_RUN_SECONDS = 500e-6",
        "_FIRST_RUN_SECONDS = 500.0",
        ["came_early"],
    ),
    Break(
        9,
        "an idle endpoint polls",
        "driver.py",
        "        is_resting = self._rest()\n        if self._has",
        "        is_resting = self._rest()\n        self.nudge()\n        if self._has",
        ["use_no_cpu"],
    ),
    Break(
        10,
        "pickles are always loaded",
        "codec/decoder.py",
        "marker is _PICKLE and not self._allow_pickle",
        "False",
        ["its_own_permission"],
    ),
    Break(
        10,
        "pickle is on by default",
        "options.py",
        "allow_pickle: bool = False",
        "allow_pickle: bool = True",
        ["needs_both_ends"],
    ),
    Break(
        10,
        "a type's module is imported",
        "codec/decoder.py",
        "    registration = _BY_NAME.get(name)",
        '    __import__(name.partition(".")[0])\n    registration = _BY_NAME.get(name)',
        ["is_not_imported"],
    ),
    Break(
        11,
        "importing sets a variable",
        "__init__.py",
        "__all__ = [",
        '__import__("os").environ["UCX_TLS"] = "tcp"\n__all__ = [',
        ["no_setting_changes"],
    ),
    Break(
        11,
        "importing loads uvloop",
        "__init__.py",
        "__all__ = [",
        "import uvloop\n__all__ = [",
        ["no_optional_package"],
    ),
]


def copy_tree(copy: Path) -> None:
    for name in ["msgxfer", "tests"]:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    # A compiled module would hide the changes to its source.
    for compiled in list(copy.rglob("*.so")):
        if compiled.with_name(compiled.name.partition(".")[0] + ".py").exists():
            compiled.unlink()


def run_tests(copy: Path, promise: int, names: list[str]) -> subprocess.CompletedProcess[str]:
    files = sorted(copy.glob(f"tests/conformance/test_promise_{promise:02}_*.py"))
    selection = " or ".join(f"({name})" for name in names)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-k", f"not uvloop and ({selection})", *files],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy), "MSGXFER_TEST_PATIENCE": "5"},
        capture_output=True,
        text=True,
    )


def problems_with(copy: Path, change: Break) -> list[str]:
    path = copy / "msgxfer" / change.path
    source = path.read_text() if path.exists() else ""
    if (count := source.count(change.old)) != 1:
        return [f"no longer applies: {change.path} has {count} of {change.old!r}"]
    # Python trusts cached bytecode if its source has the same size and second.
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    path.write_text(source.replace(change.old, change.new))
    try:
        codes = {name: run_tests(copy, change.promise, [name]).returncode for name in change.tests}
    finally:
        path.write_text(source)
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    return [
        f"survived: {name}" if code == TESTS_PASSED else f"pytest exited with {code}: {name}"
        for name, code in codes.items()
        if code != TESTS_FAILED
    ]


def check_promise(copy: Path, promise: int) -> bool:
    changes = [change for change in BREAKS if change.promise == promise]
    unbroken = run_tests(copy, promise, [name for change in changes for name in change.tests])
    if unbroken.returncode != TESTS_PASSED:
        print(f"{promise:2}  its tests fail with nothing broken:", unbroken.stdout, unbroken.stderr)
        return False
    all_caught = True
    for change in changes:
        problems = problems_with(copy, change)
        print(f"{promise:2}  {change.fault}: {'; '.join(problems) or 'caught'}", flush=True)
        all_caught &= not problems
    return all_caught


def main() -> int:
    known = sorted({change.promise for change in BREAKS})
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("promises", nargs="*", type=int, metavar="PROMISE")
    promises = parser.parse_args().promises or known
    if not set(promises) <= set(known):
        parser.error(f"the promises are numbered {known[0]} to {known[-1]}")
    with tempfile.TemporaryDirectory(prefix="msgxfer-broken-") as directory:
        copy_tree(Path(directory))
        results = [check_promise(Path(directory), promise) for promise in promises]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
