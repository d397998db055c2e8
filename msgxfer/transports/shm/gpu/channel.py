"""The GPU channel's two directions, as the protocol sees them."""

from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.wire import Contiguous
from msgxfer.transports.shm.doorbell import Doorbell
from msgxfer.transports.shm.gpu.account import Account
from msgxfer.transports.shm.gpu.receiving import Receiving
from msgxfer.transports.shm.gpu.records import GPU_ACK, GPU_ANSWER, KINDS
from msgxfer.transports.shm.gpu.sending import Sending

# A smaller payload fits the ring, where it can leave even while the peer is busy.
FROM_BYTES = 2 * 2**20


class GpuChannel(Channel):
    name = "gpu"
    kinds = KINDS

    def __init__(self, context: ChannelContext, doorbell: Doorbell) -> None:
        self._account = Account(context.peer)
        self._sending = Sending(context, doorbell, self._account)
        self._receiving = Receiving(context, doorbell, self._account)
        self.is_receiving = False

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._account.nbytes

    @property
    def fallback(self) -> str | None:  # type: ignore[override]
        return self._account.fallback

    def send_next(self, outgoing: Outgoing, records: list[Contiguous]) -> bool:
        if outgoing.first_source is None or outgoing.nbytes < FROM_BYTES:
            return False
        return self._sending.step(outgoing, records)

    def stop_send(self, outgoing: Outgoing) -> None:
        self._sending.stop()

    def is_waiting_for_peer(self) -> bool:
        return self._sending.is_waiting_for_peer()

    def progress(self) -> int:
        return self._sending.progress()

    def on_record(self, kind: int, value: int, body: bytes, message: Incoming | None) -> None:
        if kind == GPU_ACK:
            self._sending.on_acknowledgement(value)
        elif kind == GPU_ANSWER:
            self._sending.on_answer(value, body)
        else:
            self.is_receiving = self._receiving.on_record(kind, value, body, message)

    def receive(self, message: Incoming | None) -> bool:
        return self._receiving.advance()

    def stop_receive(self, message: Incoming) -> None:
        self._receiving.stop()
        self.is_receiving = False

    def close(self) -> None:
        self._sending.close()
        self._receiving.stop()
