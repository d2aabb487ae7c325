"""Compares a program's outputs with references, within what its dtypes and reductions let them differ by."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusionfe.records import fp4
from fusionfe.records.dtypes import FP4, compute_dtype, convert_tensor
from fusionfe.records.inputs import check_inputs, copies_of
from fusionfe.records.program import Program, Record, Ref, refs_in
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import OPS, Tag, argument
from fusionfe.reference.evaluator import run_reference


class _Noise(NamedTuple):
    """What the rounding errors of a value come from."""

    arithmetic: float = 0.0  # the epsilon of the least precise dtype that was computed in
    storage: float = 0.0  # the epsilon of the least precise 8- or 16-bit dtype that was passed through
    terms: int = 1  # the length of the longest sum


def _terms(record: Record, shapes: Shapes) -> int:
    op = OPS[record.op]
    if op.kind and not op.kind.selects:
        dims = [argument(record, "dim")] if Tag.SCAN in op.tags else argument(record, "dims")
        return math.prod(shapes.of(record.args[0])[dim] for dim in dims)
    return shapes.of(record.args[0])[-1] if Tag.PRODUCT in op.tags else 1


def tolerances(program: Program, inputs: Sequence[Any]) -> list[tuple[float, float]]:
    """The absolute and the relative tolerance of each output."""
    shapes = Shapes(program, lambda slot: inputs[slot].shape, inputs.__getitem__)
    noises: dict[Ref, _Noise] = {}
    for record in program.records:
        sources = [_Noise(terms=_terms(record, shapes))]
        if record.op not in ("shape", "size"):
            sources += [noises[ref] for ref in refs_in(record.args)]
        for type in record.types:
            if type.dtype is not FP4 and (type.dtype.is_floating_point or type.dtype.is_complex):
                wide = compute_dtype(type.dtype)
                narrow = 0.0 if wide is type.dtype else torch.finfo(type.dtype).eps
                sources.append(_Noise(torch.finfo(wide).eps, narrow))
        changed = record.args[:1] if record.op == "copy_to" else record.results
        noises.update(dict.fromkeys(changed, _Noise(*map(max, zip(*sources)))))

    result = []
    for arithmetic, storage, terms in map(noises.__getitem__, program.outputs):
        # A reordered sum may end on the other side of a rounding, which is a whole step of a narrow dtype.
        steps = min(4 * storage, max(storage, 1 / 32))
        result.append((32 * arithmetic * math.sqrt(terms), 64 * arithmetic * math.log2(2 * terms) + steps))
    return result


def evaluate_apart(
    program: Program, inputs: Sequence[Any], device: torch.device | None
) -> list[torch.Tensor]:
    """The reference evaluator's outputs. The inputs and torch's generators are left as they were."""
    device = check_inputs(program, inputs, device)
    if program.updates or any(record.op == "copy_to" for record in program.records):
        inputs = copies_of(inputs)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return run_reference(program, inputs, device)


def check_outputs(
    program: Program,
    inputs: Sequence[Any],
    outputs: Sequence[torch.Tensor],
    references: Sequence[torch.Tensor],
) -> None:
    """Raises an `AssertionError` that names the first output that differs."""
    if len(outputs) != len(references):
        raise AssertionError(f"Expected {len(outputs)} reference outputs, but got {len(references)}")
    # Attention's random state is opaque, and torch's kernels leave the unused parts of it unwritten.
    opaque = {ref for record in program.records if record.op == "sdpfa_fwd" for ref in record.results[2:]}
    for i, (got, want, (atol, rtol)) in enumerate(zip(outputs, references, tolerances(program, inputs))):
        if program.outputs[i] in opaque:
            continue
        want = want.detach().to(got.device)
        if got.shape != want.shape:
            raise AssertionError(f"output {i} has sizes {list(got.shape)}, its reference {list(want.shape)}")
        if got.dtype is FP4 and want.dtype is FP4:
            got, want = fp4.unpacked(got), fp4.unpacked(want)
        if got.is_floating_point() or got.is_complex():
            dtype = torch.promote_types(compute_dtype(got.dtype), compute_dtype(want.dtype))
            got, want = convert_tensor(got.detach(), dtype), convert_tensor(want, dtype)
            # An element that is small because terms cancelled has the error of a typical one.
            sizes = want.abs().nan_to_num_(0, 0, 0)
            atol += 2 * rtol * (sizes.div_(sizes.numel()).sum().item() if sizes.numel() else 0)
            wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True)
        else:
            wrong, atol, rtol = got != want, 0, 0
        if wrong.any():
            index = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
            raise AssertionError(
                f"output {i} differs from its reference in {int(wrong.sum())} of {wrong.numel()} elements. "
                f"At {list(index)} it is {got[index].item()}, not {want[index].item()} "
                f"(absolute tolerance {atol:.3g}, relative {rtol:.3g})"
            )
