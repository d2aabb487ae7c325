"""What a workload is, and the two helpers it is written with: `Draw` for inputs, `Script` for the DSL."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

import fusionfe

# A tensor or scalar handle, of fusionfe or of nvFuser.
Handle = Any

EPS = 1e-5
DROPOUT = 0.1
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_DSL_DTYPES = {torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float32: "Float"}


@dataclass(frozen=True)
class Workload(ABC):
    """One computation at one shape. Each subclass is a family: any shape of the right rank makes a member."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    # The least fraction of the memory floor to reach on an H100. Only the main set has these.
    target: float | None = None
    # The most microseconds to take there. Only the third set has these.
    target_us: float | None = None

    operation: ClassVar[str]
    # Positions of the inputs that are written in place.
    updates: ClassVar[tuple[int, ...]] = ()
    max_launches: ClassVar[int | None] = None
    # Of its matrix products, which may set the floor.
    flops: ClassVar[int] = 0
    # The share of a result's elements that rounding may send to the other side of a tie or a threshold.
    flips: ClassVar[float] = 0.0
    # Whether results must have eager's strides.
    fixes_layout: ClassVar[bool] = True

    @property
    def set(self) -> str:
        return "main" if self.target is not None else "second" if self.target_us is None else "third"

    @property
    def peers(self) -> tuple[str, ...]:
        """What it is measured beside by default."""
        return ("eager", "inductor", "tuned", "nvfuser") if self.set == "main" else ("eager", "inductor")

    @property
    def family(self) -> str:
        return self.operation

    @property
    def size(self) -> str:
        """The shape as text, with the dtype where it is not the family's usual one."""
        suffix = "" if self.dtype == type(self).dtype else f"/{_DTYPE_NAMES[self.dtype]}"
        return "x".join(map(str, self.shape)) + suffix

    @property
    def name(self) -> str:
        return f"{self.family}/{self.size}"

    @abstractmethod
    def draw(self, draw: "Draw") -> list[Tensor]:
        """Makes the inputs."""

    @abstractmethod
    def eager(self, *inputs: Any) -> list[Tensor]:
        """The computation in torch's own ops. Inductor compiles this."""

    @abstractmethod
    def define(self, script: "Script", *inputs: Any) -> list[Handle]:
        """The computation in the DSL. Returns the outputs, then the new values of the updated inputs."""

    def reference(self, *inputs: Any, **mask: Tensor) -> list[Tensor]:
        """What results are checked against."""
        return self.eager(*inputs, **mask)

    def widen(self, tensor: Tensor) -> Tensor:
        """An input in the precision that gives the true results."""
        return tensor.double() if tensor.is_floating_point() else tensor

    def inputs(self, device: torch.device | str = "cuda", seed: int = 0) -> list[Tensor]:
        return self.draw(Draw(self, torch.device(device), seed))

    def record(self, inputs: Sequence[Tensor], dsl: ModuleType = fusionfe, channel_axis: int = 1) -> Any:
        """A `FusionDefinition` for these inputs, of fusionfe unless `dsl` is nvFuser's module."""
        with dsl.FusionDefinition() as fd:
            handles = [fd.from_pytorch(t) for t in inputs]
            results = self.define(Script(fd, dsl.DataType, self.dtype, channel_axis), *handles)
            returned = len(results) - len(self.updates)
            for result in results[:returned]:
                fd.add_output(result)
            for result, position in zip(results[returned:], self.updates, strict=True):
                fd.add_output(result, alias_input=handles[position])
        return fd

    def fusion(self, device: torch.device | str = "cuda", seed: int = 0) -> tuple[Any, list[Tensor]]:
        """`(fd, inputs)`, ready for `fd.execute(inputs)` or `fd.explain(inputs)`."""
        inputs = self.inputs(device, seed)
        return self.record(inputs), inputs

    def floor_bytes(self, inputs: Sequence[Tensor]) -> int:
        """Each input read once, and each output and updated input written once. Meta tensors will do."""
        outputs = self.eager(*(t.clone() if i in self.updates else t for i, t in enumerate(inputs)))
        return sum(t.nbytes for t in [*inputs, *outputs, *(inputs[i] for i in self.updates)])


class DropoutWorkload(Workload):
    """A workload with one dropout. Its `eager` also takes `keep`, a mask to use in place of a random one.

    Implementations draw different masks, but each repeats its own under one seed, whatever the data.
    So a call on telltale inputs shows the mask that a call on the real inputs has to be consistent with.
    """

    @abstractmethod
    def make_telltale(self, *inputs: Any) -> None:
        """Overwrites the inputs with values that let the mask show in the output."""

    @abstractmethod
    def read_mask(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """From the output for telltale inputs: which elements were kept, and for which that can be told."""

    def dropout(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return torch.nn.functional.dropout(x, DROPOUT) if keep is None else x * keep / (1 - DROPOUT)


class Draw:
    """Seeded random tensors, made on their device, by default in the workload's shape, dtype and layout."""

    def __init__(self, workload: Workload, device: torch.device, seed: int) -> None:
        self.workload = workload
        self.device = device
        self.generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def _empty(self, shape: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
        channels_last = shape is None and self.workload.channels_last
        return torch.empty(
            self.workload.shape if shape is None else shape,
            dtype=dtype or self.workload.dtype,
            device=self.device,
            memory_format=torch.channels_last if channels_last else torch.contiguous_format,
        )

    def normal(
        self,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        mean: float = 0.0,
        std: float = 1.0,
    ) -> Tensor:
        return self._empty(shape, dtype).normal_(mean, std, generator=self.generator)

    def positive(self, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(shape, dtype).uniform_(0.5, 1.5, generator=self.generator)

    def integers(self, count: int, below: int) -> Tensor:
        return self._empty([count], torch.int64).random_(below, generator=self.generator)

    def varied(self, *axes: int) -> Tensor:
        """Data whose mean and spread change along `axes`, so that using a neighbour's statistics shows."""
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.workload.shape)]
        return self.normal().mul_(self.positive(shape)).add_(self.normal(shape, mean=0.25, std=0.5))


class Script:
    """An open definition, and shorthands made of the ops that fusionfe and nvFuser have in common."""

    def __init__(self, fd: Any, types: Any, dtype: torch.dtype, channel_axis: int) -> None:
        self.fd = fd
        self.ops = fd.ops
        self.types = types
        self.data_type = getattr(types, _DSL_DTYPES[dtype])
        self.channel_axis = channel_axis

    def widen(self, value: Handle) -> Handle:
        return self.ops.cast(value, self.types.Float)

    def narrow(self, value: Handle) -> Handle:
        return self.ops.cast(value, self.data_type)

    def along(self, value: Handle, axes: Sequence[int], rank: int) -> Handle:
        """Puts the dims of `value` at `axes`, among `rank` dims of which the others broadcast."""
        return self.ops.broadcast(value, [axis not in axes for axis in range(rank)])

    def count(self, value: Handle, axes: Sequence[int]) -> Handle:
        """How many elements a reduction over `axes` takes in, as a Float scalar."""
        return self.widen(functools.reduce(self.ops.mul, [value.size(axis) for axis in axes]))

    def mean(self, value: Handle, axes: Sequence[int]) -> Handle:
        total = self.ops.sum(value, list(axes), keepdim=True)
        return self.ops.mul(total, self.ops.reciprocal(self.count(value, axes)))

    def standardize(self, x: Handle, axes: Sequence[int]) -> Handle:
        var, mean = self.ops.var_mean(x, list(axes), correction=0, keepdim=True)
        return self.ops.mul(self.ops.sub(x, mean), self.ops.rsqrt(self.ops.add(var, EPS)))

    def standardize_backward(self, grad: Handle, normed: Handle, rstd: Handle, axes: Sequence[int]) -> Handle:
        """The gradient of `standardize`'s input, from that of its result `normed`."""
        ops = self.ops
        centred = ops.sub(grad, self.mean(grad, axes))
        return ops.mul(ops.sub(centred, ops.mul(normed, self.mean(ops.mul(grad, normed), axes))), rstd)

    def dropout(self, x: Handle) -> Handle:
        low, high = self.fd.define_scalar(0.0), self.fd.define_scalar(1.0)
        noise = self.ops.uniform(low, high, x.shape(), dtype=self.types.Float)
        keep = self.widen(self.ops.lt(noise, 1 - DROPOUT))
        return self.ops.mul(self.ops.mul(x, keep), 1 / (1 - DROPOUT))
