"""The first two generations' `FusionDefinition`, which tells them apart by its constructor's argument."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from fusionfe.compat import legacy_ops, profiling, segments
from fusionfe.compat.definition import Definition
from fusionfe.compat.fusion import kernel_source
from fusionfe.compat.fusion_cache import FusionCache
from fusionfe.compat.legacy_ops import FirstOperators, Scalar, Tensor, Vector, renaming
from fusionfe.compat.modules import MULTI_GPU, SCHEDULING, refusal
from fusionfe.compat.printing import LegacyPrinter
from fusionfe.definition import Device, as_device
from fusionfe.explain import Report
from fusionfe.records.arguments import (
    atomic_call,
    check_sizes,
    dsl_call,
    integer,
    integers,
    plain_number,
    sequence,
)
from fusionfe.records.dtypes import DataType, Number
from fusionfe.records.inputs import flatten_inputs, is_vector
from fusionfe.records.printing import format_program


def compute_first_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> tuple[bool, ...]:
    """The first generation's `compute_contiguity`, which knows no expanded dims."""
    if len(sizes) != len(strides):
        raise RuntimeError(f"got {len(sizes)} sizes but {len(strides)} strides")
    flags, dense = [], 1
    for size, stride in zip(reversed(sizes), reversed(strides)):
        flags.append(size == 1 or stride == dense)
        dense = dense if size == 1 else size * stride
    return tuple(reversed(flags))


class Fusion:
    """The first generation's handle: `with FusionDefinition(fusion)` fills it, or an id looks it up."""

    def __init__(self, fusion_id: int | None = None) -> None:
        self._definition = None if fusion_id is None else FusionDefinition(fusion_id)

    def _defined(self) -> "FusionDefinition":
        if self._definition is None:
            raise RuntimeError("this Fusion is not defined: record it in `with FusionDefinition(fusion):`")
        return self._definition

    def defined(self) -> bool:
        return self._definition is not None

    def id(self) -> int | None:
        return self._defined().id()

    def execute(self, inputs: Iterable[Any], **options: Any) -> list[torch.Tensor]:
        return self._defined().execute(inputs, **options)

    def print(self) -> None:
        print(self._defined().fusion_ir())


class FusionDefinition(Definition):
    """Record it in a `with` block, or override `definition`, which the first `execute` calls."""

    Operators = legacy_ops.Operators

    _module = "nvfuser"
    _handles = (Scalar, Tensor)
    _operators = legacy_ops.Operators

    def __init__(
        self,
        id: int | Fusion | None = None,
        max_length: int | None = None,
        use_multidevice_executor: bool = False,
        backend_type: Any = None,
        *,
        fusion: Fusion | None = None,
    ) -> None:
        if use_multidevice_executor:
            refusal("use_multidevice_executor", MULTI_GPU)()
        self._filled, self._id = (id, None) if isinstance(id, Fusion) else (fusion, id)
        if self._filled:
            self._operators = FirstOperators
        super().__init__()
        self._max_length = max_length
        self._pieces: list[segments.Piece] = []
        self._profile: profiling.FusionProfile | None = None
        self._captured: list[str] | None = None
        self.segments: list[Any] = []
        if self._id is not None:
            self._start(FusionCache.get().fusion(integer(self._id, "id")).recorder)
            Definition.__exit__(self)

    def __enter__(self) -> Self:
        self._id, self._pieces, self.segments = None, [], []
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if any(exception):
            return
        if self._max_length is not None and len(self._recorder.records) > self._max_length:
            raise RuntimeError(f"the definition has more records than max_length={self._max_length}")
        self._id = FusionCache.get().enter(self._fusion)
        if self._filled:
            self._filled._definition = self

    def id(self) -> int | None:
        return self._id

    def _fusion_id(self) -> int:
        return self._id or 0

    def __repr__(self) -> str:
        name = "nvfuser_incomplete_fusion" if self._id is None else f"nvfuser_fusion_id{self._id}"
        return "\n" * (not self._filled) + format_program(self.program, name, LegacyPrinter())

    def definition(self) -> None:
        raise NotImplementedError(
            "Fusion does not exist! Record it in a `with` block, or override definition()"
        )

    def _check_defined(self) -> None:
        if self._recorder.records or self._recorder.finished:
            return
        try:
            with self:
                self.definition()
        except BaseException:
            self.__enter__()  # Drops what was half recorded, so that the next call tries again.
            raise
        if hasattr(self, "schedule"):
            warnings.warn(f"fusionfe has no {SCHEDULING}, so schedule() is not called", stacklevel=4)

    # Inputs and outputs

    _define_tensor = renaming(Definition.define_tensor, symbolic_sizes="shape", contiguous="contiguity")

    def define_tensor(self, *args: Any, **kwargs: Any) -> Any:
        if "ndims" in kwargs or (args and isinstance(plain_number(args[0]), int)):
            return self._tensor_of_rank(*args, **kwargs)
        return self._define_tensor(*args, **kwargs)

    @dsl_call
    def _tensor_of_rank(self, ndims: int, dtype: DataType = DataType.Float, is_cpu: bool = False) -> Any:
        check_sizes([integer(ndims, "ndims")], least=0)
        return self._tensor([-1] * ndims, False, dtype, is_cpu)

    def _tensor_like(self, *args: Any, **kwargs: Any) -> Any:
        is_first = self._filled and "static_sizes" not in kwargs
        return (self._first_tensor_like if is_first else super()._tensor_like)(*args, **kwargs)

    def _first_tensor_like(
        self, sizes: Any, strides: Any, dtype: DataType = DataType.Float, is_cpu: bool = False
    ) -> Any:
        sizes, strides = integers(sizes, "sizes"), integers(strides, "strides")
        check_sizes(sizes, least=0)
        shape = [1 if size == 1 else -1 for size in sizes]
        return self._tensor(shape, compute_first_contiguity(sizes, strides), dtype, is_cpu)

    @dsl_call
    def define_vector(  # type: ignore[override]
        self, values: Any = None, dtype: DataType = DataType.Int, *, size: Any = None
    ) -> Vector:
        """Given a size, that many inputs. Given ints and scalars, those."""
        if values is None or isinstance(plain_number(values), Number):
            return Vector(super().define_vector(values if size is None else size))
        values = sequence(values, "values")
        check_sizes(self._recorder.sizes(values, "values"))
        return Vector(x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in values)

    @atomic_call
    def add_output(self, output: Any, alias_input: Any = None, stride_order: Any = None) -> None:
        if is_vector(alias_input) and stride_order is None:
            alias_input, stride_order = None, alias_input
        if stride_order is not None and alias_input is not None:
            raise TypeError("incompatible function arguments: give either alias_input or stride_order")
        if isinstance(alias_input, Tensor):
            alias_input = alias_input.recorder.uncast(alias_input)
        if stride_order is not None and (order := sequence(stride_order, "stride_order")):
            output = self.ops.stride_order(output, order)
        super().add_output(output, alias_input)

    def inputs(self) -> list[int]:
        return [ref.index for ref in self.program.input_positions]

    def outputs(self) -> list[int]:
        return [record.args[0].index for record in self._recorder.records if record.op == "add_output"]

    def extents(self) -> list[int]:
        """The sizes of the inputs' dims are numbered from -1 down."""
        return list(range(-1, -1 - sum(record.types[0].rank for record in self.program.inputs), -1))

    # Running

    def execute(
        self,
        inputs: Iterable[Any],
        backend: str | None = None,
        *,
        device: Device = None,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
        **options: Any,
    ) -> list[torch.Tensor]:
        self._check_defined()
        self._captured = [] if capture_debug_output else None
        if print_repro:
            inputs = list(inputs)
            print(self.repro_script_for(inputs))
        if capture_debug_output:
            self._dumped.clear()
        if profile:
            with profiling.PythonProfiler() as profiler:
                outputs = super().execute(inputs, backend, device=device, **options)
            self._profile = profiler.profile
            return outputs
        if not self._pieces:
            return super().execute(inputs, backend, device=device, **options)
        inputs, wanted = flatten_inputs(inputs), None if device is None else as_device(device)
        ours = options.pop("options", None)
        self._take_options(inputs, **options)
        return segments.run_pieces(self.program, self._pieces, inputs, backend, wanted, ours)

    def segment(self, inputs: Iterable[Any]) -> list[Any]:
        """Definitions that `execute` runs in turn from now on, or none if this one is a single segment."""
        self._check_defined()
        inputs = flatten_inputs(inputs)
        is_whole = len(self.explain(inputs).segments) <= 1
        self._pieces = [] if is_whole else segments.cut(self.program, inputs, FusionDefinition)
        self.segments = [piece.definition for piece in self._pieces]
        return self.segments

    def profile(self) -> profiling.FusionProfile:
        if self._profile is None:
            raise ValueError("there is no profile yet: call execute(inputs, profile=True) first")
        return self._profile

    def _show(self, text: str) -> None:
        if self._captured is None:
            super()._show(text)
        else:
            self._captured.append(text + "\n")

    def debug_output(self) -> str | None:
        return None if self._captured is None else "".join(self._captured)

    # What was generated

    def _latest_report(self) -> Report:
        self._executor(None)
        return self.fec.explain_latest()

    def fusion_ir(self) -> str:
        self._check_defined()
        return repr(self)

    def last_cuda_code(self, intrinsic_code: bool = False, override_user_schedule: bool = False) -> str:
        return kernel_source(self._latest_report(), intrinsic_code)

    def cuda_code_for(
        self, inputs: Iterable[Any], intrinsic_code: bool = False, override_user_schedule: bool = False
    ) -> str:
        return kernel_source(self.explain(inputs), intrinsic_code)

    def last_scheduled_fusion_ir(
        self, tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        return str(self._latest_report())

    def scheduled_fusion_ir_for(
        self, inputs: Iterable[Any], tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        return str(self.explain(inputs))
