"""Runs a case on a backend, and compares all that a caller can see with the reference evaluator."""

import random
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch

from fusionfe.executor import recycling, signature
from fusionfe.executor.dispatch import Executor, runtime_for
from fusionfe.executor.emit import thread
from fusionfe.executor.kernels import candidates, forcing
from fusionfe.executor.plan.heuristics import plans
from fusionfe.executor.plan.plan import Infeasible
from fusionfe.executor.segment import bundles, inline, segmenter
from fusionfe.records.program import RecordError
from tests.fuzz.bounds import Bounded, distance
from tests.fuzz.cases import Input, arguments


def check(case, backend="emulator"):
    """Raises if the backend is wrong. Otherwise returns counts of what was compared and which plans ran."""
    device = torch.device("cuda", torch.cuda.current_device()) if backend == "cuda" else torch.device("cpu")
    program, seen = case.definition().program, Counter()
    rng = random.Random(case.plans)
    target = runtime_for(backend, device).target
    if case.plans:
        target = _smaller(target, rng)
    is_wide = case.plans % 8 == 1  # Indices have 64 bits, as they do for huge tensors.
    executor = Executor(program, target, watch=lambda steps: _counted(steps, seen))
    with (
        mock.patch.object(signature, "LITERAL_SHAPES", case.literal_shapes),
        mock.patch.object(thread, "_INT_LIMIT", 0 if is_wide else thread._INT_LIMIT),
        _as_if_large(rng, seen) if case.plans % 3 == 1 else nullcontext(),
        forcing(lambda work, default: _choose(work, target, rng) if case.plans else None),
    ):
        for number, call in enumerate(case.calls):
            try:
                _check_call(program, executor, call, backend, device, seen)
            except Exception as error:
                error.add_note(f"in call {number}")
                raise
    return seen


@contextmanager
def _as_if_large(rng, seen):
    """Lowers the size thresholds, so that small tensors are treated as large ones are."""
    take_over, in_two_steps = recycling.take_over, inline._in_two_steps

    def counting_heirs(*args):
        operand, result = take_over(*args)
        seen["recycled"] += operand.data_ptr() == result.data_ptr()
        return operand, result

    def counting_steps(*args):
        nests = in_two_steps(*args)
        seen["totals in two steps"] += len(nests) - 1
        return nests

    with (
        mock.patch.multiple(recycling, _SMALLEST=0, take_over=counting_heirs),
        mock.patch.multiple(inline, LAUNCH_BYTES=0, _SHORTEST_ROW=2, _in_two_steps=counting_steps),
        mock.patch.object(segmenter, "LAUNCH_BYTES", rng.choice([16, 1024, segmenter.LAUNCH_BYTES])),
        mock.patch.object(bundles, "_FEWEST", 2),
        mock.patch("fusionfe.executor.plan.geometry.MOST_BLOCKS", rng.choice([4, 2**31 - 1])),
    ):
        yield


def _smaller(target, rng):
    """A device that the real one can stand in for, on which small tensors need the plans of large ones."""
    shared = min(rng.choice([4, 8, 16, 48]) << 10, target.shared_per_block)
    return replace(
        target,
        sms=min(rng.choice([1, 2, 3, 4, 4, 16]), target.sms),
        max_cluster=min(rng.choice([1, 2, 4, 8]), target.max_cluster),
        shared_per_block=shared,
        shared_per_sm=shared + 1024,
    )


def _varied(plan, work, target, rng):
    changes = {
        "vector": max(plan.vector // 2, 1),
        "batch": rng.choice([1, 2, 4]),
    }
    if work.over and not work.sides:
        changes |= {
            "in_registers": rng.choice([0, 1, 3]),
            "in_shared": rng.choice([0, 1, 2, 1024]),
            "early": not plan.early,
            "along": rng.choice([32, 64, 96]) if not plan.columns else max(plan.along // 2, 1),
        }
    plan = replace(plan, **{key: value for key, value in changes.items() if rng.random() < 0.3})
    if work.over and not work.sides and rng.random() < 0.4:
        across = plan.across if plan.columns else 1
        plan = replace(plan, across=across, split=rng.choice([2, 4]), cluster=rng.random() < 0.5)
    return plan


def _choose(work, target, rng):
    """Any of the work's plans, often with some choices changed, or None for the best."""
    if rng.random() < 0.4 or (not work.over and rng.random() < 0.6):
        return None
    plan = rng.choice(list(plans(work, target)))
    plan = _varied(plan, work, target, rng) if rng.random() < 0.7 else plan
    try:
        with forcing(lambda other, default: plan if other.nest.stores == work.nest.stores else None):
            geometry = next(candidates(work.nest, target))[0].geometries[0]
    except Infeasible:
        return None
    return None if geometry.cooperative and geometry.blocks > target.sms else plan


def _counted(steps, seen):
    launches = [launch for step in steps if isinstance(step, list) for launch, _ in step]
    seen["bundles"] += sum(len(launch.geometries) > 1 for launch in launches)
    for geometry in (geometry for launch in launches for geometry in launch.geometries):
        features = {
            "kernels": True,
            "peeled": geometry.peel is not None,
            "clusters": geometry.cluster > 1,
            "split sums": geometry.on_grid,
            "grid barriers": geometry.cooperative,
            "columns": geometry.space.columns,
            "folded": geometry.space.fold > 1,
            "tiles": geometry.space.columns and geometry.space.transposed,
            "resident blocks": geometry.plan.stages,
            "both ways": geometry.work.sides,
            "symbolic": not isinstance(geometry.blocks * geometry.items, int),
        }
        seen.update(name for name, present in features.items() if present)
    return steps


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
