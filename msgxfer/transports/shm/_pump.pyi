from collections.abc import Sequence

MOST_PIPES: int

class Pump:
    def __init__(
        self, buffers: list[memoryview], pipes: Sequence[int], over: int, is_feeding: bool
    ) -> None: ...
    @property
    def moved(self) -> int: ...
    def stop(self) -> None: ...
