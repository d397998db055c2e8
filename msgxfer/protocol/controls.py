"""Control records that wait for the end of the record being written."""

from msgxfer.protocol import records


class Controls:
    """Holds one record per kind and tag, so a peer that never reads can't make it grow."""

    def __init__(self) -> None:
        self.pending = False
        # Set when the peer needs nothing more. Bytes that it never reads could reset TCP.
        self.muted = False
        self._records: dict[tuple[int, bytes | int], bytes] = {}
        self._credit = 0

    def add(self, kind: int, tag: bytes = b"", value: int = 0, body: bytes = b"") -> None:
        if self.muted:
            return
        self.discard(kind, tag)
        self._records[kind, tag] = records.control(kind, tag, value, body)
        self.pending = True

    def add_one_of_many(self, kind: int, value: int) -> None:
        """Only for what a peer that never reads can't cause."""
        if not self.muted:
            self._records[kind, value] = records.control(kind, b"", value)
            self.pending = True

    def discard(self, kind: int, tag: bytes) -> None:
        self._records.pop((kind, tag), None)

    def grant(self, credit: int) -> None:
        if not self.muted:
            self._credit += credit
            self.pending = True

    def take(self) -> bytes:
        data = b"".join(self._records.values())
        if self._credit:
            data = records.control(records.CREDIT, b"", self._credit) + data
        self._records.clear()
        self._credit = 0
        self.pending = False
        return data
