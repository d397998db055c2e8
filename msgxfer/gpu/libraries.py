"""What only an array's own library can do on a GPU: allocate from its pool, and run a kernel.

The device must have been entered. `stream` is one of msgxfer's.
"""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from msgxfer.gpu import cuda
from msgxfer.gpu.layout import Lengths


class Words(NamedTuple):
    """Integers of `size` bytes in GPU memory. Copying those keeps every bit."""

    address: int
    shape: Lengths
    strides: Lengths
    size: int


class CuPy:
    def allocate(self, nbytes: int, device: int, stream: int) -> tuple[int, object]:
        """Return an address, and its owner."""
        with cuda.using(device, self._stream(stream)):
            array = cuda.cupy().ndarray((nbytes,), "u1")
        return array.data.ptr, array

    def copy(self, destination: Words, source: Words, device: int, stream: int) -> None:
        with cuda.using(device, self._stream(stream)):
            cuda.cupy().copyto(self._view(destination, device), self._view(source, device))

    def _stream(self, handle: int) -> Any:
        external = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        return cuda.cupy().cuda.Stream.from_external(external)

    def _view(self, words: Words, device: int) -> Any:
        cupy, (address, shape, strides, size) = cuda.cupy(), words
        reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        before, extent = -sum(step for step in reach if step < 0), sum(map(abs, reach)) + size
        memory = cupy.cuda.UnownedMemory(address - before, extent, None, device)
        return cupy.ndarray(shape, f"u{size}", cupy.cuda.MemoryPointer(memory, before), strides)


class Torch:
    def allocate(self, nbytes: int, device: int, stream: int) -> tuple[int, object]:
        torch = sys.modules["torch"]
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, device)):
            tensor = torch.empty_strided(
                (nbytes,), (1,), dtype=torch.uint8, device=torch.device("cuda", device)
            )
        return tensor.data_ptr(), tensor

    def copy(self, destination: Words, source: Words, device: int, stream: int) -> None:
        torch = sys.modules["torch"]
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, device)):
            self._view(destination, device).copy_(self._view(source, device))

    def _view(self, words: Words, device: int) -> Any:
        torch = sys.modules["torch"]
        interface = {
            "data": (words.address, False),
            "shape": words.shape,
            "strides": words.strides,
            "typestr": f"<i{words.size}",
            "version": 2,
        }
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=torch.device("cuda", device))


def library_of(is_tensor: bool) -> CuPy | Torch:
    return Torch() if is_tensor else CuPy()
