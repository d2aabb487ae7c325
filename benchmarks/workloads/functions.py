"""Workloads that are plain torch functions, which fusionfe gets through `torch.compile`."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .base import Draw, Handle, Script, Workload

_BY_NAME: dict[str, "TorchFunction"] = {}


@dataclass(frozen=True, kw_only=True)
class TorchFunction(Workload):
    # The family, then what sets the row apart.
    title: str
    function: Callable[..., Any]
    # Makes the inputs from a `Draw` and the sizes in `shape`.
    make: Callable[..., list[Tensor]]
    # Sizes in place of `shape` at which a test can afford the row.
    small: tuple[int, ...]
    # The same values in less memory, where eager would need tens of gigabytes. Eager is then no peer.
    in_pieces: Callable[..., Any] | None = None
    # Whether tuned Inductor is a peer too.
    tuned: bool = False
    # Whether moving each input and output once says anything about the least time.
    has_floor: bool = True
    flops: int = 0
    flips: float = 0.0
    updates: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _BY_NAME.setdefault(self.title, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lambdas cannot be pickled, so another process looks the row up."""
        return _look_up, (self.title, self.shape)

    @property
    def family(self) -> str:
        return self.title.partition(" ")[0]

    @property
    def size(self) -> str:
        return self.title.partition(" ")[2]

    @property
    def name(self) -> str:
        return self.title

    @property
    def peers(self) -> tuple[str, ...]:
        usual = ("inductor",) if self.in_pieces else ("eager", "inductor")
        return (*usual, "tuned") if self.tuned else usual

    def draw(self, draw: Draw) -> list[Tensor]:
        return self.make(draw, *self.shape)

    def eager(self, *inputs: Any) -> list[Tensor]:
        return _as_list(self.function(*inputs))

    def reference(self, *inputs: Any) -> list[Tensor]:
        return _as_list((self.in_pieces or self.function)(*inputs))

    def widen(self, tensor: Tensor) -> Tensor:
        """Float32 is enough for 16-bit data, and in float64 the largest rows would not fit."""
        return (
            tensor.float()
            if tensor.is_floating_point() and self.dtype.itemsize == 2
            else super().widen(tensor)
        )

    def define(self, script: Script, *inputs: Any) -> list[Handle]:
        raise TypeError(f"{self.name} is a torch function, and has no definition in the DSL")

    def floor_bytes(self, inputs: Sequence[Tensor]) -> int:
        return super().floor_bytes(inputs) if self.has_floor else 0


def _look_up(title: str, shape: tuple[int, ...]) -> TorchFunction:
    return dataclasses.replace(_BY_NAME[title], shape=shape)


def _as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
