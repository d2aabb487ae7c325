"""The reference evaluator: runs records one by one in ATen, with real views and real writes.

It is the oracle for generated kernels, so it shares nothing with ir/, and is obvious before it is quick.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.records.dtypes import FP4, convert_number, convert_tensor, copyable
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_of, evaluate
from fusionfe.records.inputs import input_behind
from fusionfe.records.layout import (
    complete_order,
    expanded_strides,
    memory_order,
    overlaps_itself,
    with_strides,
)
from fusionfe.records.library import call_library
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import (
    LIBRARY,
    OPS,
    RANDOM,
    REDUCTIONS,
    VIEWS,
    OpContext,
    Tag,
    argument,
    reference_of,
)
from fusionfe.reference import philox

_DEVICE_FAILURE = re.compile(
    r"\b(CUDA|HIP|cu[A-Za-z]+|NVRTC|NCCL)( driver| runtime)? error|\b(CU|HIP)[A-Z]+_STATUS_|CUDA_ERROR_"
    r"|out of memory|allocate memory|bad_alloc|INTERNAL ASSERT FAILED"
)


def run_reference(program: Program, inputs: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Runs `program` on inputs that `check_inputs` has accepted. If it raises, they are as they were."""
    evaluator = Evaluator(program, inputs, device)
    try:
        with torch.no_grad(), torch_private.without_autocast():
            return evaluator.run()
    except BaseException:
        for dest, old in reversed(evaluator.overwritten):
            dest.copy_(old)
        raise


class Evaluator:
    """Scalars are held as 0-d CPU tensors."""

    has_values = True

    def __init__(
        self, program: Program, inputs: Sequence[Any], device: torch.device, shapes: Shapes | None = None
    ) -> None:
        self.program, self.inputs, self.device = program, inputs, device
        self.shapes = shapes or Shapes(program, lambda i: inputs[i].shape, inputs.__getitem__)
        self.values: dict[Ref, Tensor] = {}
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.seed: int | Tensor = 0
        self.next_offset = 0

    def run(self) -> list[Tensor]:
        records = self.program.records
        if any(r.op in RANDOM and argument(r, "rng_seed") is None for r in records):
            seed, self.next_offset, seed_tensor = philox.next_state(self.device)
            self.seed = seed if seed_tensor is None else seed_tensor
        last_reader = {ref: record for record in records for ref in refs_in(record.args)}
        kept = {ref for record in records if record.op == "add_output" for ref in refs_in(record.args)}
        for record in records:
            try:
                self.values.update(zip(record.results, self.compute(record)))
            except (RuntimeError, IndexError) as error:
                if isinstance(error, NotImplementedError) or _is_device_failure(error):
                    raise
                raise self.program.error(record, str(error)) from error
            for ref in refs_in(record.args):
                if last_reader[ref] is record and ref not in kept:
                    self.values.pop(ref, None)
        return self.finish()

    def finish(self) -> list[Tensor]:
        """Writes the alias outputs, from values that are all read first, and gathers the others."""
        updates = [(r, self.values[r.args[1]], _copy(self.load(r.args[0]))) for r in self.program.updates]
        outputs = {ref: self.output(ref) for ref in self.program.outputs}
        for record, dest, source in updates:
            try:
                self.write(dest, source)
            except RuntimeError as error:
                if _is_device_failure(error):
                    raise
                raise self.program.error(record, str(error)) from error
        return [outputs[ref] for ref in self.program.outputs]

    def output(self, ref: Ref) -> Tensor:
        if input_behind(self.program, ref) is not None and self.values[ref].device != self.device:
            return self.values[ref]  # A 0-d CPU tensor comes back on the CPU.
        x = self.load(ref)
        if ref in self.program.input_positions:
            return x
        updates = [(record.args[0], self.values[record.args[1]]) for record in self.program.updates]
        for value, dest in updates:
            if value is ref and (dest.shape, dest.dtype) == (x.shape, x.dtype):
                return dest
        # A view of an updated input, or of one that its range of memory ties to it, keeps the old values.
        tied = [dest for _, dest in updates]
        others = [y for y in self.inputs if isinstance(y, Tensor)]
        for member in tied:
            tied += [y for y in others if may_overlap(y, member)]
            others = [y for y in others if not may_overlap(y, member)]
        return _copy(x) if any(may_overlap(x, y) for y in tied) else x

    def write(self, dest: Tensor, source: Tensor) -> None:
        if overlaps_itself(dest.shape, dest.stride()):
            raise RuntimeError(
                f"cannot write to a tensor whose elements overlap: sizes {list(dest.shape)}, "
                f"strides {list(dest.stride())}"
            )
        dest, source = copyable(dest), copyable(convert_tensor(source, dest.dtype))
        old = dest.clone()
        dest.copy_(source)
        self.overwritten.append((dest, old))

    # Operands

    def raw(self, operand: Operand) -> Tensor:
        """The tensor that is held for the operand, wherever and in whichever dtype that is."""
        if isinstance(operand, Const):
            return _scalar(operand.value, operand.type.dtype)
        return self.values[operand]

    def load(self, operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """The operand on the device, in its recorded dtype (an Index input may be int32) or in `dtype`."""
        return convert_tensor(self.raw(operand), dtype or self.program.type_of(operand).dtype).to(self.device)

    def plain(self, operand: Operand) -> Any:
        """A tensor on the device, or a number."""
        return self.load(operand) if self.program.type_of(operand).is_tensor else self.raw(operand).item()

    # Records

    def compute(self, record: Record) -> Sequence[Tensor]:
        args = record.args
        match record.op:
            case "add_output":
                return []
            case "copy_to":
                self.write(self.values[args[0]], _copy(self.load(args[1])))
                return []
            case "define_tensor" | "define_scalar":
                x, type = self.inputs[self.program.input_positions[record.results[0]]], record.types[0]
                return [x.detach() if type.is_tensor else _scalar(x, type.dtype)]
            case "shape" | "size":
                return [_scalar(self.shapes.value(result), torch.int64) for result in record.results]
        if record.op in LIBRARY:
            return call_library(record, substitute(args, self.plain))
        results = self.apply(record)
        return (
            results if record.op in VIEWS or not record.types[0].is_tensor else self.laid_out(record, results)
        )

    def apply(self, record: Record) -> Sequence[Tensor]:
        """What the op's reference gives."""
        args, is_tensor = record.args, record.types[0].is_tensor
        if record.op in ELEMENTWISE:
            operands = [self.load(arg) if is_tensor else self.raw(arg) for arg in args]
            return [evaluate(record.op, dtypes_of(self.program, record), operands)]
        if record.op in VIEWS or not is_tensor:  # The operand must be the very tensor that is held.
            args = self.raw(args[0]), *substitute(args[1:], self.plain)
        else:
            args = substitute(args, self.plain)
        results = reference_of(record)(self.context(record), *args)
        return [results] if isinstance(results, Tensor) else results

    def context(self, record: Record) -> OpContext:
        shape, dtype = self.shapes.of(record.results[0]), record.types[0].dtype
        return OpContext(shape, dtype, self.device, self.draw, self.has_values)

    def laid_out(self, record: Record, results: Sequence[Tensor]) -> list[Tensor]:
        """The results with their recorded dtypes, the promised strides, and storage of their own."""
        shape, strides = self.shapes.of(record.results[0]), self.strides_of(record)
        operands = [self.values[ref] for ref in refs_in(record.args)]
        converted = [convert_tensor(x, type.dtype).expand(shape) for x, type in zip(results, record.types)]
        return [with_strides(x, strides, operands) for x in converted]

    def strides_of(self, record: Record) -> tuple[int, ...]:
        """Those that are promised for the results of an op that is no view or library call."""
        shape = self.shapes.of(record.results[0])
        operands = [self.values[ref] for ref in refs_in(record.args) if self.program.type_of(ref).is_tensor]
        order: Sequence[int] = range(len(shape))
        if Tag.KEEPS_ORDER in OPS[record.op].tags:
            order = _common_order(operands, len(shape))
        elif record.op in REDUCTIONS:
            order = _reduced_order(operands[0], argument(record, "dims"), len(shape))
        return expanded_strides(shape, order, [dim.expanded for dim in record.types[0].dims])

    def draw(self, name: str, seed: int | None, offset: int | None, count: int, dtype: torch.dtype) -> Tensor:
        if seed is None or offset is None:
            self.next_offset += 1
            return philox.DISTRIBUTIONS[name](self.seed, self.next_offset - 1, count, dtype, self.device)
        return philox.DISTRIBUTIONS[name](seed, offset, count, dtype, self.device)


def _is_device_failure(error: Exception) -> bool:
    """Memory, the driver or a vendor's library failed. For most of those torch has no class, only words."""
    is_typed = isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))
    return is_typed or _DEVICE_FAILURE.search(str(error)) is not None


def _copy(x: Tensor) -> Tensor:
    return copyable(x).clone().view(FP4) if x.dtype is FP4 else x.clone()


def _scalar(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(convert_number(value, dtype), dtype=dtype, device="cpu")


def varying_dims(x: Tensor) -> list[int]:
    """The dims along which x has different elements, outermost first."""
    return [dim for dim in memory_order(x.stride()) if x.shape[dim] > 1 and x.stride(dim)]


def _common_order(operands: Sequence[Tensor], rank: int) -> list[int]:
    """The memory order of the operands that have most dims, or row-major if those disagree."""
    orders = {tuple(dim + rank - x.ndim for dim in varying_dims(x)) for x in operands}
    most = max(map(len, orders))
    leaders = [order for order in orders if len(order) == most]
    return complete_order(leaders[0] if len(leaders) == 1 else (), rank)


def _reduced_order(x: Tensor, dims: Sequence[int], rank: int) -> list[int]:
    kept = [dim for dim in range(x.ndim) if dim not in dims or x.ndim == rank]
    return complete_order([kept.index(dim) for dim in varying_dims(x) if dim not in dims], rank)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())))

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
