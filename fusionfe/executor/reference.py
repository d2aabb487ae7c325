"""The reference evaluator: runs records one by one in ATen, with real views and real writes.

It is the oracle for generated kernels, so it shares nothing with ir/, and is obvious before it is quick.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.executor import philox
from fusionfe.records.dtypes import compute_dtype, convert_number, convert_tensor, extremes
from fusionfe.records.elementwise import ELEMENTWISE, evaluate, signature
from fusionfe.records.inputs import input_behind
from fusionfe.records.layout import complete_order, dense_strides, memory_order, overlaps_itself, with_strides
from fusionfe.records.library import LIBRARY, call_library
from fusionfe.records.ops.factories import RANDOM_OPS
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.shapes import Shapes, slice_range

_VIEWS = (
    *("set", "broadcast", "broadcast_in_dim", "expand", "reshape", "permute", "squeeze"),
    *("slice", "strided_slice", "select", "stride_order"),
)
_REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin", "var", "var_mean", "welford")
_KEEPS_ORDER = ("cast", "clone", "segment_set", "flip")
_DEVICE_FAILURE = re.compile(
    r"\b(CUDA|HIP|cu[A-Za-z]+|NVRTC|NCCL)( driver| runtime)? error|\b(CU|HIP)[A-Z]+_STATUS_|CUDA_ERROR_"
    r"|out of memory|allocate memory|bad_alloc|INTERNAL ASSERT FAILED"
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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

    def __init__(self, program: Program, inputs: Sequence[Any], device: torch.device) -> None:
        self.program, self.inputs, self.device = program, inputs, device
        self.shapes = Shapes(program, lambda i: inputs[i].shape, inputs.__getitem__)
        self.values: dict[Ref, Tensor] = {}
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        draws = sum(record.op in RANDOM_OPS and record.args[3] is None for record in program.records)
        seed, self.next_offset, seed_tensor = philox.next_state(device, draws) if draws else (0, 0, None)
        self.seed = seed if seed_tensor is None else seed_tensor

    def run(self) -> list[Tensor]:
        records = self.program.records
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
        updates = [(r, self.values[r.args[1]], self.load(r.args[0]).clone()) for r in self.program.updates]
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
        return x.clone() if any(may_overlap(x, y) for y in tied) else x

    def write(self, dest: Tensor, source: Tensor) -> None:
        if overlaps_itself(dest.shape, dest.stride()):
            raise RuntimeError(
                f"cannot write to a tensor whose elements overlap: sizes {list(dest.shape)}, "
                f"strides {list(dest.stride())}"
            )
        old = dest.clone()
        dest.copy_(convert_tensor(source, dest.dtype))
        self.overwritten.append((dest, old))

    # Operands

    def raw(self, operand: Operand) -> Tensor:
        if isinstance(operand, Const):
            return _scalar(operand.value, operand.type.dtype)
        return self.values[operand]

    def load(self, operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """The operand on the device, in its recorded dtype (an Index input may be int32) or in `dtype`."""
        return convert_tensor(self.raw(operand), dtype or self.program.type_of(operand).dtype).to(self.device)

    def plain(self, operand: Operand) -> Any:
        return self.load(operand) if self.program.type_of(operand).is_tensor else self.raw(operand).item()

    # Records

    def compute(self, record: Record) -> Sequence[Tensor]:
        op, args = record.op, record.args
        if op == "add_output":
            return []
        if op == "copy_to":
            self.write(self.values[args[0]], self.load(args[1]).clone())
            return []
        if op in LIBRARY:
            return call_library(record, substitute(args, self.plain))
        if op in ("define_tensor", "define_scalar"):
            x = self.inputs[self.program.input_positions[record.results[0]]]
            return [x.detach() if op == "define_tensor" else _scalar(x, record.types[0].dtype)]
        if op in ("shape", "size"):
            return [_scalar(self.shapes.value(result), torch.int64) for result in record.results]
        if op in _VIEWS:
            return [self.view(record)]
        if not record.types[0].is_tensor:
            return [self.map(record, [self.raw(operand) for operand in args if isinstance(operand, Operand)])]

        shape = self.shapes.of(record.results[0])
        operands = [self.values[ref] for ref in refs_in(args)]
        order: Sequence[int] = range(len(shape))
        if op in ELEMENTWISE or op in _KEEPS_ORDER:
            order = _common_order(operands, len(shape))
            results = [self.map(record, [self.load(arg) for arg in args if isinstance(arg, Operand)])]
        elif op in _REDUCTIONS:
            kept = [
                dim for dim in range(operands[0].ndim) if dim not in args[1] or operands[0].ndim == len(shape)
            ]
            order = complete_order(
                [kept.index(d) for d in _order(operands[0]) if d not in args[1]], len(shape)
            )
            results = [x.reshape(shape) for x in self.reduce(record)]
        else:
            results = [getattr(self, op)(record.types[0].dtype, shape, *args)]

        dims = record.types[0].dims
        dense = dense_strides([1 if dim.expanded else size for dim, size in zip(dims, shape)], order)
        strides = [0 if dim.expanded else stride for dim, stride in zip(dims, dense)]
        converted = [convert_tensor(x, type.dtype).expand(shape) for x, type in zip(results, record.types)]
        return [with_strides(x, strides, operands) for x in converted]

    def map(self, record: Record, operands: Sequence[Tensor]) -> Tensor:
        if record.op in ELEMENTWISE:
            return evaluate(record.op, signature(self.program, record), operands)
        if record.op == "flip":
            return _bits(operands[0]).flip(record.args[1]).view(operands[0].dtype)
        return convert_tensor(operands[0], record.types[0].dtype)

    def view(self, record: Record) -> Tensor:
        op, (source, *args) = record.op, record.args
        x, shape = self.raw(source), self.shapes.of(record.results[0])
        if op in ("broadcast", "broadcast_in_dim"):
            is_new = args[0] if op == "broadcast" else [dim not in args[1] for dim in range(len(shape))]
            return x[tuple(None if new else slice(None) for new in is_new)].expand(shape)
        if op == "expand":
            return x.expand(shape)
        if op == "reshape":
            return x.reshape(shape)
        if op == "permute":
            return x.permute(args[0])
        if op == "squeeze":
            return x[tuple(0 if dim in args[0] else slice(None) for dim in range(x.ndim))]
        if op == "select":
            return x.select(args[1], self.shapes.value(args[0]))
        if op in ("slice", "strided_slice"):
            return x[tuple(slice(*bounds) for bounds in zip(*map(self.shapes.values, args)))]
        if op == "stride_order":
            order = memory_order(args[0])
            is_dense = x.permute(order).is_contiguous()
            strides = dense_strides(shape, order)
            return x.as_strided(shape, strides) if is_dense else with_strides(x, strides, [x])
        return x.detach()

    def reduce(self, record: Record) -> Sequence[Tensor]:
        op, (source, dims, *options), dtype = record.op, record.args, record.types[0].dtype
        x = self.load(source, dtype if op in ("sum", "prod") else None)
        exact = torch.float64 if op in ("var", "var_mean", "welford") else torch.int64
        x = x.to(compute_dtype(x.dtype) if x.is_floating_point() or x.is_complex() else exact)
        rows = x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
        count = rows.shape[-1]
        if op in ("max", "min") and not count:
            return [rows.new_full(rows.shape[:-1], extremes(dtype)[op == "min"])]
        if op not in ("var", "var_mean", "welford"):
            return [getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))(rows, -1)]
        rows = rows.to(torch.promote_types(rows.dtype, torch.float64))
        mean = rows.mean(-1)
        squares = (rows - mean[..., None]).abs().square().sum(-1)
        if op == "welford":
            return [mean, squares, torch.full_like(squares, count, dtype=torch.int64)]
        return [squares / max(count - options[0], 0), mean]

    # The remaining ops: each is a method that takes the result's dtype and shape, and the record's args.

    def full(self, dtype: torch.dtype, shape: Sequence[int], _: Any, value: Operand, *rest: Any) -> Tensor:
        return self.load(value, dtype)

    def iota(self, dtype: torch.dtype, shape: Sequence[int], _: Any, *args: Any) -> Tensor:
        wide = compute_dtype(dtype) if dtype.is_floating_point or dtype.is_complex else torch.int64
        start, step = self.load(args[0], wide), self.load(args[1], wide)
        return start + torch.arange(shape[0], device=self.device).to(wide) * step

    def random_state(self, seed: Operand | None, offset: Operand | None) -> tuple[int | Tensor, int]:
        if seed is not None and offset is not None:
            return self.plain(seed), self.plain(offset)
        self.next_offset += 1
        return self.seed, self.next_offset - 1

    def uniform(self, dtype: torch.dtype, shape: Sequence[int], *args: Any) -> Tensor:
        wide = compute_dtype(dtype)
        low, high = self.load(args[0], wide), self.load(args[1], wide)
        u = philox.uniform(*self.random_state(*args[3:5]), math.prod(shape), wide, self.device).view(shape)
        x = u * (high - low) + low
        return torch.where(x.to(dtype).to(wide) == high.to(dtype).to(wide), low, x)

    def normal(self, dtype: torch.dtype, shape: Sequence[int], *args: Any) -> Tensor:
        wide = compute_dtype(dtype)
        z = philox.normal(*self.random_state(*args[3:5]), math.prod(shape), wide, self.device).view(shape)
        return z * self.load(args[1], wide) + self.load(args[0], wide)

    def pad(
        self, dtype: torch.dtype, shape: Sequence[int], source: Ref, widths: Any, value: Operand
    ) -> Tensor:
        x = self.load(source)
        result = part = self.load(value, dtype).expand(shape).clone()
        for dim, before in enumerate(self.shapes.values(widths)[::2], 1):
            start, length = slice_range(x.shape[-dim], max(-before, 0), max(shape[-dim] - before, 0))
            x, part = (
                x.narrow(-dim, start, length),
                part.narrow(-dim, before + start if length else 0, length),
            )
        part.copy_(x)
        return result

    def cat(self, dtype: torch.dtype, shape: Sequence[int], sources: Sequence[Ref], dim: int) -> Tensor:
        return torch.cat([_bits(self.load(source)) for source in sources], dim).view(dtype)

    def triu(self, dtype: torch.dtype, shape: Sequence[int], source: Ref, diagonal: Any) -> Tensor:
        return _bits(self.load(source)).triu(self.shapes.value(diagonal)).view(dtype)

    def gather(self, dtype: torch.dtype, shape: Sequence[int], source: Ref, index: Ref, dim: int) -> Tensor:
        return self.look_up(self.load(source), self.load(index, torch.int64), dim)

    def take_along_axis(
        self, dtype: torch.dtype, shape: Sequence[int], source: Ref, index: Ref, dim: int
    ) -> Tensor:
        x = self.load(source).expand(*shape[:dim], -1, *shape[dim + 1 :])
        return self.look_up(x, self.load(index, torch.int64).expand(shape), dim)

    def index_select(
        self, dtype: torch.dtype, shape: Sequence[int], source: Ref, index: Ref, dim: int
    ) -> Tensor:
        along_dim = self.load(index, torch.int64).reshape(shape[dim], *[1] * (len(shape) - dim - 1))
        return self.look_up(self.load(source), along_dim.expand(shape), dim)

    def embedding_fwd(self, dtype: torch.dtype, shape: Sequence[int], index: Ref, weight: Ref) -> Tensor:
        rows = self.load(index, torch.int64).flatten()[:, None].expand(-1, shape[-1])
        return self.look_up(self.load(weight), rows, 0).reshape(shape)

    def look_up(self, x: Tensor, index: Tensor, dim: int) -> Tensor:
        wrong = index[(index < 0) | (index >= x.shape[dim])]
        if wrong.numel():
            raise RuntimeError(f"index {wrong[0].item()} is out of range for a dim of size {x.shape[dim]}")
        return _bits(x).gather(dim, index).view(x.dtype)


def _is_device_failure(error: Exception) -> bool:
    """Memory, the driver or a vendor's library failed. For most of those torch has no class, only words."""
    is_typed = isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))
    return is_typed or _DEVICE_FAILURE.search(str(error)) is not None


def _scalar(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(convert_number(value, dtype), dtype=dtype, device="cpu")


def _bits(x: Tensor) -> Tensor:
    """x in a dtype that torch can move around, which it cannot always do with float8 and uint64."""
    return x.view(_INTEGERS[x.itemsize]) if x.itemsize == 1 or x.dtype is torch.uint64 else x


def _order(x: Tensor) -> list[int]:
    """The dims along which x has different elements, outermost first."""
    return [dim for dim in memory_order(x.stride()) if x.shape[dim] > 1 and x.stride(dim)]


def _common_order(operands: Sequence[Tensor], rank: int) -> list[int]:
    """The memory order of the operands that have most dims, or row-major if those disagree."""
    orders = {tuple(dim + rank - x.ndim for dim in _order(x)) for x in operands}
    most = max(map(len, orders))
    leaders = [order for order in orders if len(order) == most]
    return complete_order(leaders[0] if len(leaders) == 1 else (), rank)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())))

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
