"""Runs schedules of a nest on copies of what it writes, and checks their results against the default's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusionfe.executor.codegen.cuda_values import Service
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.tuning.operands import Kernels, Values, name_of
from fusionfe.ir.expr import Reduced, RowOp, walk
from fusionfe.ir.layout import Layout
from fusionfe.ir.nest import Nest, Store
from fusionfe.ir.sizes import value_of

_ALIGNMENT = 512  # That of torch's allocator. A copy lies within it as its original does.
_CHUNK = 1 << 24  # elements that are compared at a time
_POISON = 0xFF  # NaN in floats, so that an element which a schedule leaves out shows


@dataclass
class _Result:
    """Memory that the nest writes, as bytes."""

    dtype: torch.dtype
    tolerance: float
    start: torch.Tensor | None  # the original, where the result depends on it
    scratch: torch.Tensor
    expected: torch.Tensor | None = None

    def reset(self) -> None:
        if self.start is None:
            self.scratch.fill_(_POISON)
        else:
            self.scratch.copy_(self.start)

    def is_right(self) -> bool:
        assert self.expected is not None
        pairs = zip(*(x.split(_CHUNK * self.dtype.itemsize) for x in (self.scratch, self.expected)))
        return all(
            torch.equal(got, want) or _is_close(got.view(self.dtype), want.view(self.dtype), self.tolerance)
            for got, want in pairs
        )


def _is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    if not tolerance:
        return False
    if not (want.is_floating_point() or want.is_complex()):  # A quantised value may fall either way.
        is_byte = want.dtype in (torch.int8, torch.uint8)
        return is_byte and bool((got.short() - want.short()).abs().max() <= 1)
    if want.itemsize < 4:
        got, want = got.float(), want.float()
    # An element that is small because terms cancelled has the error of a typical one.
    typical = want.abs().nan_to_num_(0, 0, 0).div_(want.numel()).sum().item()
    return torch.allclose(got, want, tolerance, tolerance * typical, equal_nan=True)


def _tolerance(stores: list[Store], is_exact: bool) -> float:
    """Another order of summation may change the last bits of each float on the way to these stores."""
    exprs = walk(root for store in stores for root in store.roots)
    floats = {e.dtype for e in exprs if e.dtype.is_floating_point or e.dtype.is_complex}
    if is_exact or not floats:
        return 0
    if stores[0].value.dtype not in floats and not any(isinstance(e, Reduced | RowOp) for e in exprs):
        return 0
    eps = max(torch.finfo(dtype).eps for dtype in floats)
    return max(2 * eps, min(eps**0.5, 1e-3))


class Trial:
    """What the nest only reads is not copied: its kernels take that as pointers to constants."""

    def __init__(self, nest: Nest, values: Values, default: Kernels, is_exact: bool) -> None:
        given, device = dict(values.given), values.runtime.device
        given[Service("index_flag")] = torch.zeros(1, dtype=torch.int32, device=device)
        read = set(map(name_of, nest.reads))
        stores: dict[object, list[Store]] = {}
        for store in nest.stores:
            stores.setdefault(name_of(store.buffer), []).append(store)
        self._results = []
        for memory, own in stores.items():
            buffer, tensor = own[0].buffer, given[memory]
            if is_input := isinstance(memory, int):
                nbytes = value_of(Layout(tuple(tensor.shape), tensor.stride()).span) * tensor.itemsize
            else:
                nbytes = value_of(buffer.layout.span) * buffer.dtype.itemsize
            storage = torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
            original = storage[tensor.storage_offset() * tensor.itemsize :][:nbytes]
            skipped = tensor.data_ptr() % _ALIGNMENT
            given[memory] = torch.empty(skipped + nbytes, dtype=torch.uint8, device=device)[skipped:]
            is_update = is_input or memory in read or any(s.operands or s.combine for s in own)
            start = original if is_update else None
            self._results.append(_Result(buffer.dtype, _tolerance(own, is_exact), start, given[memory]))
        self._values = Values(given, values.runtime)
        self.default = self._run(default)
        for result in self._results:
            result.expected = result.scratch.clone()

    def checked(self, kernels: Kernels) -> Callable[[], None] | None:
        """A function that launches them, if their results are right."""
        launch = self._run(kernels)
        return launch if all(result.is_right() for result in self._results) else None

    def _run(self, kernels: Kernels) -> Callable[[], None]:
        bound = self._values.bound(kernels)

        def launch() -> None:
            bound()
            counts.launches -= len(kernels)  # Whether a CUDA graph pays is judged by a first call's count.

        for result in self._results:
            result.reset()
        launch()
        return launch
