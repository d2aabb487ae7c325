"""`FusionDefinition`: records a program and runs it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from fusionfe.executor.dispatch import Executor, executor_for
from fusionfe.explain import Report, explain
from fusionfe.records.arguments import check_sizes, constant, dsl_call, flag, integer, integers, sequence
from fusionfe.records.dtypes import DataType, Number, convert_number, to_data_type
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.layout import check_stride_order, compute_tensor_descriptor, memory_order
from fusionfe.records.ops import Operators
from fusionfe.records.printing import format_program
from fusionfe.records.program import SCALAR_TYPES, Const, Dim, Program, RecordError, Type
from fusionfe.records.recorder import Recorder

_VECTORS = frozenset((list, tuple, torch.Size))


class FusionDefinition:
    """A program of tensor operations, recorded once in a `with` block and then run on any fitting inputs.

    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))
    (y,) = fd.execute([torch.randn(8, 1024)])
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._recorder = Recorder()
        self.ops = Operators(self._recorder)
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        if self._recorder.finished:
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.finished = True

    @property
    def program(self) -> Program:
        """What has been recorded so far."""
        return Program(self._recorder.records)

    def __repr__(self) -> str:
        return format_program(self.program)

    # Inputs and outputs

    @dsl_call
    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declares the next input, in one of two forms.

        define_tensor(shape, contiguity=False, dtype=DataType.Float, is_cpu=False, stride_order=[])
            A size of -1 is known only at run time, and a size of 1 broadcasts. `stride_order[i]` is the
            rank of dim i in memory, with 0 innermost. `contiguity` is one bool, or a flag for each dim in
            memory order, where None marks an expanded dim.

        define_tensor(sizes, strides, dtype=DataType.Float, static_sizes=False, is_cpu=False)
            Takes the layout from an example. Sizes other than 1 may change unless `static_sizes`.
        """
        second = args[1] if len(args) > 1 and isinstance(args[1], (list, tuple)) else ()
        has_strides = bool(second) and all(x is not None and not isinstance(x, bool) for x in second)
        if has_strides or "strides" in kwargs or "static_sizes" in kwargs:
            return self._tensor_like(*args, **kwargs)
        return self._tensor(*args, **kwargs)

    @dsl_call
    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declares the next input, with the dtype and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise RuntimeError(f"{'nested' if tensor.is_nested else tensor.layout} tensors are not supported")
        is_cpu = tensor.is_cpu and not tensor.ndim
        return self._tensor_like(tensor.shape, tensor.stride(), tensor.dtype, static_sizes, is_cpu)

    def _tensor(
        self,
        shape: Sequence[int],
        contiguity: Sequence[bool | None] | bool = False,
        dtype: DataType | torch.dtype = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = (),
    ) -> Tensor:
        if not isinstance(contiguity, bool):
            contiguity = tuple(
                [x if x is None else flag(x, "contiguity") for x in sequence(contiguity, "contiguity")]
            )
        order = integers(stride_order or (), "stride_order")
        args, type = _declare(
            integers(shape, "shape"), contiguity, to_data_type(dtype), flag(is_cpu, "is_cpu"), order
        )
        return self._recorder.record("define_tensor", args, type)

    def _tensor_like(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType | torch.dtype = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Tensor:
        example = integers(sizes, "sizes"), integers(strides, "strides"), flag(static_sizes, "static_sizes")
        args, type = _declare_like(*example, to_data_type(dtype), flag(is_cpu, "is_cpu"))
        return self._recorder.record("define_tensor", args, type)

    @dsl_call
    def define_scalar(
        self,
        value: Number | DataType | torch.dtype | None = None,
        dtype: DataType | torch.dtype | None = None,
    ) -> Scalar:
        """Given a number, a constant. Given only a dtype (by default Double), the next input."""
        if isinstance(value, (DataType, torch.dtype)) and dtype is None:
            value, dtype = None, value
        if value is None:
            dtype = to_data_type(DataType.Double if dtype is None else dtype)
            return self._recorder.record("define_scalar", (dtype,), SCALAR_TYPES[dtype])
        if dtype is None or dtype is DataType.Null:
            number = constant(value)
        else:
            type = SCALAR_TYPES[to_data_type(dtype)]
            number = Const(
                convert_number(value if isinstance(value, int) else constant(value).value, type.dtype), type
            )
        return Scalar(self._recorder, number, number.type)

    @dsl_call
    def define_vector(self, size: int) -> list[Scalar]:
        """Declares `size` Int inputs, which `execute` takes as one list."""
        if integer(size, "size") < 0:
            raise RuntimeError(f"the size of a vector must not be negative, got {size}")
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    @dsl_call
    def add_output(self, output: Tensor, alias_input: Tensor | None = None) -> None:
        """Makes `execute` return `output`, or else write it into `alias_input` after all else is read."""
        if isinstance(output, Scalar):
            raise RuntimeError("only tensors can be outputs; ops.full makes one of a scalar")
        if alias_input is None:
            self._recorder.record_many("add_output", (self._recorder.tensor(output, "output"), None), ())
        else:
            self._recorder.update(alias_input, output)

    # Running

    def execute(
        self,
        inputs: Iterable[Any],
        backend: str | None = None,
        *,
        device: int | str | torch.device | None = None,
    ) -> list[torch.Tensor]:
        """Runs the program on tensors and numbers, in the order declared, and returns its outputs.

        `backend` is "cuda", "emulator" or "reference". `device` is needed only if no input tells it.
        """
        executor = self._executor or self._find_executor()
        latest = executor.latest
        if latest is not None and latest.fits(inputs, backend, device):
            return latest.run(inputs, False)
        args = inputs if type(inputs) is list or type(inputs) is tuple else _as_list(inputs)
        if not _VECTORS.isdisjoint(map(type, args)):
            args = [x for arg in args for x in (arg if type(arg) in _VECTORS else (arg,))]
        try:
            return executor.run(args, backend, None if device is None else _as_device(device, args))
        except RecordError as error:
            raise self.program.error(self._recorder.records[error.position], error.reason) from None

    def explain(self, inputs: Iterable[Any], target: str | None = None) -> Report:
        """What `execute` would do with these CUDA, CPU or meta tensors. Nothing is compiled or run.

        `target` is "h100", "a100" or "b200". By default it is the inputs' GPU, or else an H100.
        """
        args = [x for arg in _as_list(inputs) for x in (arg if type(arg) in _VECTORS else (arg,))]
        self._find_executor()
        return explain(self.program, args, target)

    def _find_executor(self) -> Executor:
        recorder = self._recorder
        if not recorder.records and not recorder.finished:
            raise NotImplementedError("Fusion does not exist! Record it in `with FusionDefinition() as fd:`")
        if not any(record.op in ("add_output", "copy_to") for record in reversed(recorder.records)):
            raise NotImplementedError("Fusion is empty! It has no outputs and updates nothing")
        executor = executor_for(self.program)
        if recorder.finished:
            self._executor = executor
        return executor


def _as_list(inputs: Iterable[Any]) -> list[Any]:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("incompatible function arguments: execute takes a list of inputs, got a tensor")
    return list(inputs)


def _as_device(device: int | str | torch.device, inputs: Sequence[Any]) -> torch.device:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        all_on_cpu = all(x.is_cpu for x in inputs if isinstance(x, torch.Tensor))
        if device.type != "cpu" or not all_on_cpu:
            raise AssertionError(f"device must be a CUDA device, or the CPU for CPU tensors, got {device}")
    return device


@functools.lru_cache(maxsize=1024)
def _declare(
    shape: tuple[int, ...],
    contiguity: tuple[bool | None, ...] | bool,
    dtype: DataType,
    is_cpu: bool,
    stride_order: tuple[int, ...],
) -> tuple[tuple[Any, ...], Type]:
    """The args and the type of a define_tensor record."""
    check_sizes(shape)
    if is_cpu and shape:
        raise RuntimeError(f"only a 0-d tensor can be declared with is_cpu=True, got {len(shape)} dims")
    flags = (contiguity,) * len(shape) if isinstance(contiguity, bool) else contiguity
    if len(flags) != len(shape):
        raise RuntimeError(f"Length of contiguity argument must be {len(shape)}, got {list(flags)}")
    stride_order = check_stride_order(stride_order, len(shape))
    by_dim = {dim: None if shape[dim] == 1 else x for dim, x in zip(memory_order(stride_order), flags)}
    dims = [Dim.made(size, expanded=True) if by_dim[i] is None else Dim(size) for i, size in enumerate(shape)]
    return (shape, tuple(by_dim.values()), dtype, is_cpu, stride_order), SCALAR_TYPES[dtype].with_dims(dims)


@functools.lru_cache(maxsize=1024)
def _declare_like(
    sizes: tuple[int, ...], strides: tuple[int, ...], static_sizes: bool, dtype: DataType, is_cpu: bool
) -> tuple[tuple[Any, ...], Type]:
    check_sizes(sizes, least=0)
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = tuple(size if static_sizes or size == 1 else -1 for size in sizes)
    return _declare(shape, tuple(contiguity), dtype, is_cpu, tuple(stride_order))
