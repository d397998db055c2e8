"""The UCX side of a `RawPeer`, written from docs/wire-format.md on top of ucxx."""

import asyncio

from msgxfer.transports.ucx import library as ucx_library
from tests.protocol.raw import record

UCX_CHUNK, UCX_ACK, UCX_COMMIT = 13, 14, 15
GREETING_BYTES = 16384
TAG = 2**63 + 5


def announcement(size):
    return record(UCX_CHUNK, value=size)


class RawUcx:
    def __init__(self):
        self._api = api = ucx_library.load()
        settings = {"RNDV_THRESH": "0", "MM_ERROR_HANDLING": "y", "CMA_MEMORY_INVALIDATE": "y"}
        context = api.UCXContext(settings, (api.Feature.TAG, api.Feature.WAKEUP))
        self._worker = api.UCXWorker(context)
        self._endpoint = None
        self._under_way = []

    async def connect(self, raw):
        await raw.say(worker=self._worker.address.tobytes(), tag=TAG)
        note = await raw.hear()
        address = self._api.UCXAddress.create_from_buffer(note["worker"])
        self._endpoint = self._worker.create_endpoint_from_worker_address(address, True)
        self._peer_tag = self._api.UCXXTag(note["tag"])
        await self._agree(raw)

    async def greet(self, raw):
        sent = self.send(bytes(GREETING_BYTES))
        await self.receive(GREETING_BYTES)
        await self.finish(sent)
        await self._agree(raw)

    def send(self, data):
        request = self._endpoint.tag_send(self._api.Array(data), self._peer_tag)
        self._under_way.append((request, data))
        return request

    async def receive(self, size):
        data = bytearray(size)
        request = self._endpoint.tag_recv(self._api.Array(data), self._api.UCXXTag(TAG))
        self._under_way.append((request, data))
        await self.finish(request)
        return bytes(data)

    async def finish(self, request):
        while not request.completed:
            self._worker.progress()
            await asyncio.sleep(0.001)
        request.check_error()

    async def _agree(self, raw):
        await raw.say(ok=True)
        assert await raw.hear() == {"ok": True}

    def close(self):
        if self._endpoint is not None:
            self._endpoint.close_blocking()
            self._worker.progress()
            ucx_library.release_cancelled(self._endpoint)
        self._endpoint = self._worker = self._under_way = None


async def join_by_ucx(raw, cleanup):
    """Either side's part of the handshake after the hellos."""
    ucx = RawUcx()
    cleanup.callback(ucx.close)
    await ucx.connect(raw)
    await ucx.greet(raw)
    return ucx
