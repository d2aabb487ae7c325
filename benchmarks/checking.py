"""Whether an implementation computes what eager PyTorch does.

The truth is eager on inputs cast to a wider type. Eager on the real inputs gives the dtypes and layouts,
and shows how far from the truth honest arithmetic in those dtypes lands.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .workloads import DropoutWorkload, Workload
from .workloads.base import DROPOUT

# Runs a workload on the input tensors it was prepared for, and returns the outputs.
Call = Callable[[], Sequence[Tensor]]

# The relative error in norm that always passes: one unit in the last place of a 16-bit type, and room for
# reordered sums and approximate instructions in fp32. Twice eager's own error passes too.
_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-5, torch.float64: 1e-12}
# The truth is rounded to float8 too, so most elements agree, and the others are one step of 1/8 apart.
_TOLERANCE[torch.float8_e4m3fn] = 2**-5
_TOLERANCE[torch.float8_e5m2] = 2**-4
# How much further off than the whole tensor a single element may be.
_ELEMENT_SLACK = 4
# How many standard deviations a statistic of a dropout mask may stray.
_SIGMAS = 6


class WrongResult(AssertionError):
    pass


class Checker:
    """Checks calls that work on `inputs`. It resets these tensors to their present values before each."""

    def __init__(self, workload: Workload, inputs: Sequence[Tensor]) -> None:
        self.workload = workload
        self.inputs = inputs
        self.originals = [t.clone() for t in inputs]
        self.expected = None if isinstance(workload, DropoutWorkload) else self._expect()

    def check(self, call: Call, layout: bool = True) -> None:
        """Raises `WrongResult` unless outputs and updated inputs are right, and other inputs untouched."""
        expected = self.expected or self._expect(keep=self._recover_mask(call))
        _poison(call())
        self._reset()
        outputs = call() if self.expected else _seeded(call)
        updates = self.workload.updates
        if len(outputs) + len(updates) != len(expected):
            raise WrongResult(f"{len(outputs)} outputs, expected {len(expected) - len(updates)}")
        results = {f"output {i}": t for i, t in enumerate(outputs)}
        results |= {f"updated input {i}": self.inputs[i] for i in updates}
        for (what, got), (eager, truth) in zip(results.items(), expected):
            _compare_form(what, got, eager, layout and self.workload.fixes_layout)
            _compare_values(what, got, eager, truth, self.workload.flips)
        for i, (now, before) in enumerate(zip(self.inputs, self.originals)):
            if i not in updates and not torch.equal(now, before):
                raise WrongResult(f"input {i} was changed")

    def _reset(self) -> None:
        for tensor, original in zip(self.inputs, self.originals):
            tensor.copy_(original)

    def _expect(self, **mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Eager's value and the true value of each output, then of each updated input."""

        def results(inputs: list[Tensor]) -> list[Tensor]:
            return [*self.workload.reference(*inputs, **mask), *(inputs[i] for i in self.workload.updates)]

        eager = results([t.clone() for t in self.originals])
        # cuDNN does not cover every layout in float64.
        with torch.backends.cudnn.flags(enabled=False):
            truth = results([self.workload.widen(t) for t in self.originals])
        return list(zip(eager, truth))

    def _recover_mask(self, call: Call) -> Tensor:
        assert isinstance(self.workload, DropoutWorkload)
        self.workload.make_telltale(*self.inputs)
        keep, known = self.workload.read_mask(_seeded(call)[0])
        next_keep, _ = self.workload.read_mask(call()[0])
        _check_rate("dropped", ~keep, known, DROPOUT)
        _check_rate("dropped in two calls running", ~keep & ~next_keep, known, DROPOUT**2)
        for axis, size in enumerate(keep.shape):
            # Disjoint pairs of neighbours are independent of each other, as the test of the rate assumes.
            first, second = slice(0, size - size % 2, 2), slice(1, size, 2)
            dropped, told = ~keep.movedim(axis, 0), known.movedim(axis, 0)
            what = f"dropped with their neighbour on axis {axis}"
            _check_rate(what, dropped[first] & dropped[second], told[first] & told[second], DROPOUT**2)
        return keep


def _seeded(call: Call) -> Sequence[Tensor]:
    torch.manual_seed(0)
    return call()


def _poison(outputs: Sequence[Tensor]) -> None:
    """The allocator gives this memory to the next call, where an element left unwritten then shows."""
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else 0)


def _check_rate(what: str, happened: Tensor, known: Tensor, chance: float) -> None:
    trials, count = int(known.sum()), int((happened & known).sum())
    # The 1 widens the bound for small counts, whose tail is longer than a normal one.
    if abs(count - trials * chance) > _SIGMAS * math.sqrt(trials * chance * (1 - chance) + 1):
        raise WrongResult(f"dropout: {count / trials:.3%} of elements are {what}, expected {chance:.3%}")


def _compare_form(what: str, got: Tensor, eager: Tensor, layout: bool) -> None:
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        raise WrongResult(
            f"{what} is {got.dtype} {list(got.shape)}, expected {eager.dtype} {list(eager.shape)}"
        )
    if layout and any(size > 1 and a != b for size, a, b in zip(got.shape, got.stride(), eager.stride())):
        raise WrongResult(f"{what} has strides {got.stride()}, expected {eager.stride()}")


def _compare_values(what: str, got: Tensor, eager: Tensor, truth: Tensor, flips: float) -> None:
    if not got.is_floating_point():
        if (count := int((got != truth).sum())) > flips * got.numel():
            raise WrongResult(f"{what} has {count} wrong elements")
        return
    tolerance = _TOLERANCE[got.dtype]
    if got.dtype.itemsize == 1:  # torch has no arithmetic in float8.
        got, eager, truth = got.float(), eager.float(), truth.float()
    error, eager_error, size = (got - truth).abs_(), (eager - truth).abs_(), truth.abs()
    if flips:
        flipped = (error > _ELEMENT_SLACK * tolerance * (size + size.mean())) & error.isfinite()
        if int(flipped.sum()) <= flips * got.numel():
            error.masked_fill_(flipped, 0)
    norms = torch.stack([torch.linalg.vector_norm(t) for t in (error, eager_error, size)])
    relative, eager_relative = (norms[:2] / norms[2].clamp_min(1e-300)).tolist()
    limit = max(tolerance, 2 * eager_relative)
    if not relative <= limit:
        raise WrongResult(f"{what} has a relative error of {relative:.2e}, over {limit:.2e}")
    # A few wrong elements vanish in the norm. The mean size allows for cancellation in a small one.
    bound = size.add_(size.mean()).mul_(_ELEMENT_SLACK * limit).add_(eager_error, alpha=2)
    wrong = error > bound
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        raise WrongResult(
            f"{what} has {int(wrong.sum())} wrong elements, the first at {list(index)}: "
            f"{got[index].item():.6g}, expected {truth[index].item():.6g}"
        )
