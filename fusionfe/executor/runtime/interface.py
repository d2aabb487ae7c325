"""What the planner and the launcher know of the thing that runs kernels: a GPU or the emulator."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from fusionfe.target import Target

COUNTERS = 8192
"""Length of `Runtime.counters()`."""

MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Kernel:
    """CUDA text with one `extern "C" __global__` function, and how it must be launched."""

    name: str
    source: str
    parameters: str  # a `struct` format character for each parameter, among "PiIqQfd", or T for a TensorMap
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    is_dependent: bool = False  # It may start early, and touches no memory before `await_earlier`.


class Memory(Protocol):
    """What a launch takes for a pointer. A tensor is one."""

    def data_ptr(self) -> int: ...


class Boxes(NamedTuple):
    """A tensor of 16-bit elements in some memory, of which TMA copies boxes of 64 x `rows` x 1."""

    start: int
    sizes: tuple[int, int, int]  # The first dim is contiguous.
    strides: tuple[int, int]
    rows: int


class LoadedKernel(Protocol):
    @property
    def registers(self) -> int: ...

    @property
    def spilled_bytes(self) -> int:
        """Local memory a thread."""

    @property
    def resident_blocks(self) -> int:
        """How many blocks `current_target()` holds at once; 0 if it cannot run the kernel or cannot tell."""

    def bind(self, blocks: int) -> Callable[..., None]:
        """A function that launches `blocks` blocks on the current stream, from any thread.

        It takes `Memory` or None for each pointer parameter, a pair of `Memory` and `Boxes` for each tensor
        map, and a number for each of the others.
        """


Clock = Callable[[Callable[[], object], int], float]
"""Takes a function that launches kernels, and how often to time it. Gives microseconds."""


class Runtime(Protocol):
    clock: Clock | None
    """Without one, nothing is autotuned."""

    @property
    def target(self) -> Target:
        """The whole device."""

    def current_target(self) -> Target:
        """As much of the device as launches on the current stream may use. It is less in a green context."""

    @property
    def device(self) -> torch.device: ...

    def load(self, kernels: Iterable[Kernel]) -> list[LoadedKernel]:
        """Compiles those that no cache holds, in parallel, and each as soon as it comes."""

    def current_device(self) -> int | None:
        """`empty`, `counters` and launches need this to be the index of `device`."""

    def capturing(self) -> bool:
        """Whether launches on the current stream go into a CUDA graph."""

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> torch.Tensor:
        """Unwritten memory, aligned to at least 16 bytes."""

    def counters(self) -> Memory:
        """int32 words that no concurrent launch shares. They start as zeros; kernels leave them usable."""

    def index_flag(self) -> torch.Tensor:
        """One int32 that the host can read without synchronising. Kernels set it on an out-of-range index."""
