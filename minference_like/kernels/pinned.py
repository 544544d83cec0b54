"""Pinned host memory. Pinning is slow and stalls the GPU, so it is done before a prompt and kept for the next one.

PyTorch keeps the pinned blocks that are freed, and hands them out again by size. The system counts those as used, so
this module keeps track of how many of ours there are.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..errors import warn


def block_bytes(size: int) -> int:
    """What a pinned allocation really takes."""
    return 1 << (size - 1).bit_length()


def block_if_snug(size: int) -> int:
    """`block_bytes`, or 0 where that would waste too much and the tensor should stay pageable."""
    return block_bytes(size) if block_bytes(size) <= 1.15 * size else 0


class PinnedMemory:
    def __init__(self) -> None:
        self._owned: Counter[int] = Counter()  # Numbers of blocks, by their size.
        self._used: Counter[int] = Counter()
        self._exhausted = False  # The system has refused to pin more.

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def free_unused(self) -> None:
        if torch.cuda.is_initialized():
            torch._C._host_emptyCache()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pageable where the system will pin no more, as under WSL2."""
        size = block_bytes(math.prod(shape) * dtype.itemsize)
        if self._exhausted and self._owned[size] <= self._used[size]:
            return torch.empty(shape, dtype=dtype, device="cpu")
        try:
            tensor = self.allocate(shape, dtype)
        except RuntimeError as error:  # CUDA calls this "out of memory", although the GPU is not full.
            if not self._exhausted:
                self._exhausted = True
                warn(
                    f"The system will pin no more host memory ({str(error).partition(chr(10))[0]}). The cache goes to "
                    "pageable memory, whose copies are slower. kv='int8' would need less of it."
                )
            return torch.empty(shape, dtype=dtype, device="cpu")
        self._used[size] += 1
        self._owned[size] = max(self._owned[size], self._used[size])
        weakref.finalize(tensor.untyped_storage(), self._used.subtract, [size])
        return tensor

    @property
    def idle_bytes(self) -> int:
        """Pinned by an earlier prompt, and free for the next."""
        return sum((self._owned - self._used).elements())

    def reserve(self, sizes: Iterable[int], room: int) -> None:
        """Pin a block for each size, so that `empty` finds it. `room` is what the system can still give."""
        wanted = Counter(map(block_bytes, sizes))
        reused = wanted & (self._owned - self._used)
        held = [self.empty((size,), torch.uint8) for size in reused.elements()]
        if sum((wanted - reused).elements()) > room:
            self.release()  # The other idle blocks are in the way.
        held += [self.empty((size,), torch.uint8) for size in (wanted - reused).elements() if not self._exhausted]

    def release(self) -> None:
        """Give the idle blocks back to the system."""
        if self.idle_bytes:
            self.free_unused()
            self._owned, self._exhausted = self._used.copy(), False


MEMORY = PinnedMemory()  # One for the process, as PyTorch's own pool is.
