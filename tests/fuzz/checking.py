"""Runs a case on a backend, and compares all that a caller can see with the reference evaluator."""

import functools
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from fusionfe.executor import dispatch, donation, signature
from fusionfe.executor.dispatch import Executor, runtime_for
from fusionfe.executor.runtime import emulator_runtime, target_named
from fusionfe.executor.schedule.combine import Meeting
from fusionfe.executor.segment import inline
from fusionfe.options import CompilerOptions
from fusionfe.records.program import RecordError
from tests.fuzz.bounds import Bounded, distance
from tests.fuzz.cases import Input, arguments
from tests.fuzz.schedules import random_schedule


def check(case, backend="emulator"):
    """Raises if the backend is wrong. Otherwise returns counts of what was compared and what kernels ran."""
    device = torch.device("cuda", torch.cuda.current_device()) if backend == "cuda" else torch.device("cpu")
    program, seen = case.definition().program, Counter()
    runtime = runtime_for(backend, device)
    if backend == "emulator" and _fuses_products(case):
        runtime = emulator_runtime(replace(target_named("h100"), sms=4))
    options = _options(case, runtime.target)
    executor = Executor(program, options, functools.partial(_counted, seen))
    with (
        _counting(seen),
        mock.patch.object(dispatch, "runtime_for", lambda *arguments: runtime),
        # In oneDNN's bfloat16 products, a row's NaN may reach the row before it.
        torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None),
    ):
        for number, call in enumerate(case.calls):
            try:
                _check_call(program, executor, call, backend, device, seen)
            except Exception as error:
                error.add_note(f"in call {number}")
                raise
    return seen


def _fuses_products(case):
    """Their tiles need all of an H100's shared memory."""
    return case.schedules % 6 != 5 and any(".linear(" in line or ".matmul(" in line for line in case.lines)


def _options(case, target):
    options = CompilerOptions(verify=True, literal_shapes=case.literal_shapes)
    options = replace(options, fused_products=_fuses_products(case), prices_products=False)
    if any(f".{op}(" in line for op in ("linear", "aten", "broadcast") for line in case.lines):
        options = replace(options, launch_bytes=16)  # Or these would get no register tiles.
    if not case.schedules:
        return options
    rng = random.Random(case.schedules)
    smaller = _smaller(target, rng)
    smaller = replace(target, sms=smaller.sms) if _fuses_products(case) else smaller
    options = replace(options, planned_for=smaller, shared_gpu=case.schedules % 7 == 1)
    options = replace(options, deterministic=case.schedules % 5 < 2, batch_invariant=case.schedules % 11 == 3)
    if case.schedules % 8 == 1:  # Indices have 64 bits, as they do for huge tensors.
        options = replace(options, int_limit=0)
    if case.schedules % 3 == 1:  # Small tensors are treated as large ones are.
        options = replace(
            options,
            smallest_donation=0,
            shortest_row=2,
            launch_bytes=min(rng.choice([16, 1024, options.launch_bytes]), options.launch_bytes),
            fewest_horizontal=2,
            most_blocks=rng.choice([4, options.most_blocks]),
        )
    return replace(options, force=lambda nest, default: random_schedule(nest, options, rng))


@contextmanager
def _counting(seen):
    take_over, in_two_steps = donation.take_over, inline._in_two_steps

    def counting_donations(*args):
        operand, result = take_over(*args)
        seen["donations"] += operand.data_ptr() == result.data_ptr()
        return operand, result

    def counting_steps(*args):
        nests = in_two_steps(*args)
        seen["totals in two steps"] += len(nests) - 1
        return nests

    with (
        mock.patch.object(donation, "take_over", counting_donations),
        mock.patch.object(inline, "_in_two_steps", counting_steps),
    ):
        yield


def _smaller(target, rng):
    """A device that the real one can stand in for, on which small tensors are scheduled as large ones."""
    shared = min(rng.choice([4, 8, 16, 48]) << 10, target.shared_per_block)
    return replace(
        target,
        sms=min(rng.choice([1, 2, 3, 4, 4, 16]), target.sms),
        max_cluster=min(rng.choice([1, 2, 4, 8]), target.max_cluster),
        shared_per_block=shared,
        shared_per_sm=shared + 1024,
    )


def _counted(seen, step, kernel, function):
    geometries = step.work.geometries if kernel else ()
    seen["horizontal fusions"] += len(geometries) > 1
    for geometry in geometries:
        combines = [combine for _, combine in geometry.combines]
        features = {
            "kernels": True,
            "scans and sorts": geometry.nest.row_ops,
            "looking back": geometry.looks_back,
            "segments": geometry.nest.folds,
            "products": geometry.product,
            "attention": geometry.attention,
            "large products": geometry.gemm,
            "two large products": len(geometry.nest.gemms) > 1,
            "large products with sums": geometry.gemm and combines,
            "windows": geometry.nest.taps and geometry.nest.is_unrolled,
            "pairs": not geometry.nest.taps and geometry.nest.is_unrolled,
            "scatters": any(store.operands for store in geometry.nest.stores),
            "peeled": geometry.peel,
            "by columns": any(not combine.by_rows for combine in combines),
            "folded": any(combine.fold > 1 for combine in combines),
            "register tiles": geometry.register_tile > 1,
            "transposed": geometry.transposed,
            "strided": geometry.strided is not None,
            "pipelined": geometry.schedule.staging.depth > 1,
            "different axes": len({combine.reductions[0].over for combine in combines}) > 1,
            "symbolic": not all(isinstance(dim.vectors, int) for dim in geometry.dims),
        }
        seen.update(name for name, present in features.items() if present)
        seen.update({f"meeting {c.meeting.value}" for c in combines if c.meeting != Meeting.NONE})
    return function


def _check_call(program, executor, call, backend, device, seen):
    expected_inputs, expected_memories = arguments(call)
    inputs, memories = arguments(call, device)
    oracle = Bounded(program, expected_inputs)
    try:
        expected = oracle.run()
    except RecordError as refusal:
        if "out of range" in refusal.reason:  # Only shrinking makes these, and a GPU reports them later.
            return
        try:
            executor.run(inputs, backend, device)
        except RecordError:
            for number, (got, want) in enumerate(zip(memories, arguments(call)[1])):
                _compare(f"memory {number} after a refusal", got, want, torch.zeros(want.shape))
            seen["refusals"] += 1
            return
        raise AssertionError(f"only the reference refuses: {refusal}") from refusal

    for slot in _spare_slots(program, call, expected_inputs, expected):
        inputs[slot] = _own_copy(inputs[slot], call[slot].end)
    outputs = executor.run(inputs, backend, device, consume=True)
    assert len(outputs) == len(expected), f"{len(outputs)} outputs, expected {len(expected)}"
    for name, results, wanted in (("output", outputs, expected), ("memory", memories, expected_memories)):
        for number, (got, want) in enumerate(zip(results, wanted)):
            bound = oracle.bound(want)
            _compare(f"{name} {number}", got, want, bound)
            if name == "output":
                seen["outputs"] += 1
                seen["outputs mostly compared"] += int(2 * bound.isinf().sum() <= bound.numel())
    places, expected_places = _places([*memories, *outputs]), _places([*expected_memories, *expected])
    assert places == expected_places, f"aliasing: got {places}, expected {expected_places}"


def _spare_slots(program, call, inputs, outputs):
    """Inputs that the caller can give up, and whose memory fits them so well that a result may take it."""
    kept = {call[slot].memory for slot in signature.written_slots(program) if isinstance(call[slot], Input)}
    returned = {y.untyped_storage().data_ptr() for y in outputs}
    return [
        slot
        for slot, x in enumerate(call)
        if isinstance(x, Input) and x.memory not in kept and not x.offset and all(x.shape)
        if inputs[slot].untyped_storage().data_ptr() not in returned
    ]


def _own_copy(x, span):
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def _compare(what, got, want, bound):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{what}: got {got.dtype} {list(got.shape)}, expected {want.dtype} {list(want.shape)}"
    )
    if not want.numel():
        return
    assert all(n == 1 or a == b for n, a, b in zip(want.shape, got.stride(), want.stride())), (
        f"{what}: strides {got.stride()}, expected {want.stride()} for {list(want.shape)}"
    )
    got = got.cpu()
    wrong = distance(got, want) > bound
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {wrong.sum()} of {list(want.shape)} elements differ. At {first} it is "
            f"{got[first].item()}, expected {want[first].item()} within {bound[first].item():.3g}"
        )


def _places(tensors):
    """For each tensor, the first that has the same storage, and its offset from that."""
    firsts, places = {}, []
    for number, x in enumerate(tensors):
        if x.numel():
            first, offset = firsts.setdefault(x.untyped_storage().data_ptr(), (number, x.storage_offset()))
            places.append((number, first, x.storage_offset() - offset))
    return places
