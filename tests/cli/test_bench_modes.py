"""`msgxfer bench` with streams and structured messages."""

import contextlib
import json

import numpy as np
import pytest

import msgxfer
from msgxfer.cli.units import format_number
from tests.cli.bench import BENCH, SHORT_BENCH, report_of, table_of
from tests.support.commands import complaint_of, output_of, run, run_against

FIVE_MESSAGES = (*BENCH, "--sizes", "1001", "--seconds", "0", "--json")


class Server:
    """The benchmark's far side, which keeps what it gets and can misreport it."""

    def __init__(self, receipt=lambda receipt: receipt, reply=lambda message: message):
        self.receipt, self.reply = receipt, reply
        self.runs = [[]]

    async def __call__(self, endpoint):
        streaming = (await endpoint.recv())["stream"]
        await endpoint.send({"device": "cpu", "stream": streaming})
        with contextlib.suppress(msgxfer.ConnectionLost):
            async for message in endpoint:
                if message is None:
                    await self._end_run(endpoint)
                    continue
                self.runs[-1].append(message)
                if not streaming:
                    await endpoint.send(self.reply(message))

    async def _end_run(self, endpoint):
        messages = self.runs[-1]
        nbytes = sum(array.nbytes for each in messages for array in arrays_in(each))
        await endpoint.send(self.receipt({"messages": len(messages), "bytes": nbytes}))
        await endpoint.send(self.reply(messages[-1]))
        self.runs.append([])


def arrays_in(message):
    values = message.values() if isinstance(message, dict) else [message]
    return [value for value in values if isinstance(value, np.ndarray)]


@pytest.mark.parametrize(
    ("transport", "message"),
    [("shm", "array"), ("shm", "state-dict"), ("tcp", "dict"), ("unix", "array"), ("ucx", "array")],
)
def test_a_stream_is_measured_on_each_transport(transport, message):
    report = report_of("--stream", "--transport", transport, "--message", message)
    assert (report["transport"], report["mode"], report["message"]) == (
        transport,
        "stream",
        message,
    )
    assert [result["nbytes"] for result in report["results"]] == [8, 1 << 20]
    for result in report["results"]:
        assert result["messages"] >= 5
        assert result["messages_per_second"] == result["messages"] / result["seconds"]
        assert result["bytes_per_second"] == result["bytes_received"] / result["seconds"]


def test_a_stream_shows_as_a_table_json_and_a_plot(tmp_path):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    output = run(*SHORT_BENCH, "--stream", "--message", "dict", *files).stdout
    assert output.startswith("Stream of dicts over shm")
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["messages"], row["MB/s"]) for row in table_of(output)] == [
        (f"{each['messages']:,}", format_number(each["bytes_per_second"] / 1e6)) for each in results
    ]
    assert "messages per second" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(("message", "arrays"), [("array", 1), ("dict", 1), ("state-dict", 100)])
async def test_a_stream_waits_for_no_reply_and_reports_what_arrived(message, arrays):
    server = Server()
    done = await run_against(server, *FIVE_MESSAGES, "--stream", "--message", message, "--connect")
    [result] = json.loads(output_of(done))["results"]
    timed = server.runs[-2]
    assert result["messages"] == len(timed) == 5
    assert [len(arrays_in(each)) for each in timed] == [arrays] * 5
    assert sum(array.nbytes for each in timed for array in arrays_in(each)) == 5005
    assert result["bytes_received"] == 5005


async def test_the_scalars_of_a_dict_change_with_each_message():
    server = Server()
    output_of(await run_against(server, *FIVE_MESSAGES, "--message", "dict", "--connect"))
    [messages] = server.runs
    for name in ("id", "step", "time"):
        assert len({each[name] for each in messages}) == len(messages) >= 5


@pytest.mark.parametrize(
    ("receipt", "complaint"),
    [
        (lambda true: true | {"messages": 0}, "the server counted 0 of 1,001"),
        (lambda true: true | {"bytes": true["bytes"] - 1}, "the server counted 1 of 1,000"),
        (lambda true: np.arange(2), "didn't say how much"),
    ],
)
async def test_a_stream_that_did_not_all_arrive_is_an_error(receipt, complaint):
    done = await run_against(Server(receipt=receipt), *FIVE_MESSAGES, "--stream", "--connect")
    assert complaint in complaint_of(done)


@pytest.mark.parametrize("mode", [(), ("--stream",)], ids=["ping-pong", "stream"])
@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("array", lambda array: array.astype(int)),
        # Only after the warm-up.
        ("dict", lambda sent: sent | {"step": min(sent["step"], 3)}),
        ("dict", lambda sent: sent["data"]),
        ("state-dict", lambda sent: sent | {"layers.99.weight": ~sent["layers.99.weight"]}),
        ("state-dict", lambda sent: dict(list(sent.items())[:-1])),
    ],
)
async def test_a_changed_message_is_an_error(mode, message, change):
    arguments = *FIVE_MESSAGES, *mode, "--message", message, "--connect"
    done = await run_against(Server(reply=change), *arguments)
    assert "1001 B came back changed" in complaint_of(done)
