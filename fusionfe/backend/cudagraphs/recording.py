"""One captured graph, with the way of its inputs into it and of its results out of it.

Nothing stays allocated in the graph's pool: its tensors are known by their addresses alone. So graphs can
share a pool, and its size is that of the largest. What the user gets is copied out after each replay.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.backend.cudagraphs.copying import buffer_like, copier, flat, on_storage, unowned_storage
from fusionfe.backend.cudagraphs.streams import Loan, Pool, Stream
from fusionfe.executor.launcher import raise_index_error
from fusionfe.executor.runtime.stats import counts, stats
from fusionfe.executor.signature import Overlaps
from fusionfe.fx.layouts import Addresses, Layouts, is_number, is_plain_tensor, picker
from fusionfe.fx.traced import is_dense


class Uncapturable(Exception):
    """The message says why."""


class Roles(NamedTuple):
    """What a graph does with its arguments and results, by position."""

    pinned: Collection[int]  # arguments that it uses where they are; other tensors are copied in
    written: Collection[int]
    lendable: Collection[int]  # results that may stay in its memory
    overlaps: Overlaps  # Those that overlap a written one are pinned.


class Recording:
    def __init__(
        self,
        stream: Stream,
        pool: Pool,
        run: Callable[[list[Any]], list[Any]],
        arguments: Sequence[Any],
        layouts: Layouts,
        roles: Roles,
    ) -> None:
        """Captures `run(arguments)`, which does not run."""
        self.pool = pool
        copied = [position for position in layouts.in_memory if position not in roles.pinned]
        before = stats()
        self._graph, inputs, results = stream.capture(
            pool, lambda: [buffer_like(x) if i in copied else x for i, x in enumerate(arguments)], run
        )
        self._launches, self._calls = (
            counts.launches - before.launches,
            counts.library_calls - before.library_calls,
        )
        counts.launches -= self._launches
        counts.library_calls -= self._calls
        self._flag = stream.index_flag().numpy().data

        order = {position: number for number, position in enumerate(layouts.in_memory)}
        self._pinned = picker([order[position] for position in roles.pinned])
        self.copied = picker([order[position] for position in copied])
        self._overlaps = roles.overlaps
        self._addresses = tuple(arguments[position].data_ptr() for position in roles.pinned)
        self._storages = [weakref.ref(arguments[position].untyped_storage()) for position in roles.pinned]
        self._updated = picker([position for position in roles.written if position in roles.pinned])
        with torch.inference_mode(False), torch.no_grad():  # Later calls may be in either mode.
            self._inputs = _Inputs(inputs, copied, roles.written)
            self._results = _Results(results, inputs, roles.lendable, stream, pool)
        self.lends = self._results.loan is not None
        if self._results.loan:
            self._results.loan.settle()

    def serves(self, addresses: Addresses, overlaps: Overlaps) -> bool:
        return self._pinned(addresses) == self._addresses and overlaps == self._overlaps

    def is_orphaned(self) -> bool:
        """Whether a tensor that it uses in place is gone, so that it is unlikely to serve again."""
        return any(storage() is None for storage in self._storages)

    def replay(self, arguments: list[Any]) -> list[Any]:
        """The pool must be free."""
        if self._flag[0]:
            raise_index_error(self._flag)
        self._inputs.copy_in(arguments)
        self._graph.replay()
        self._inputs.copy_back(arguments)
        if updated := self._updated(arguments):
            torch.autograd.graph.increment_version(updated)
        counts.launches += self._launches
        counts.library_calls += self._calls
        self.pool.loan = self._results.loan
        results = self._results.make(arguments)
        arguments.clear()
        return results


class _Inputs:
    def __init__(self, inputs: Sequence[Any], copied: Sequence[int], written: Collection[int]) -> None:
        buffers = {i: on_storage(unowned_storage(inputs[i]), inputs[i]) for i in copied}
        # An expanded tensor cannot be written element by element, and gaps would take a launch of their own.
        whole = [i for i in copied if is_dense(inputs[i]) or i in written]
        self._gapped = [i for i in copied if i not in whole]
        self._pick = picker(whole)
        self._buffers = [*(buffers[i] for i in whole), *(flat(buffers[i]) for i in self._gapped)]
        self._copy = copier(self._buffers)
        self._pick_written = picker([i for i in copied if i in written])
        self._written = [buffers[i] for i in copied if i in written]
        self._copy_written = copier(self._written)

    def copy_in(self, arguments: Sequence[Any]) -> None:
        if self._buffers:
            self._copy(self._buffers, [*self._pick(arguments), *(flat(arguments[i]) for i in self._gapped)])

    def copy_back(self, arguments: Sequence[Any]) -> None:
        if self._written:
            self._copy_written(self._pick_written(arguments), self._written)


class _View(NamedTuple):
    """A result that shares an argument's memory, or a copy's with other results."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int  # in bytes, from its base's first element

    def of(self, base: Tensor) -> Tensor:
        start = base.storage_offset() * base.itemsize + self.start
        if base.dtype != self.dtype:
            x = torch.empty(0, dtype=self.dtype, device=base.device)
            return x.set_(base.untyped_storage(), start // x.itemsize, self.shape, self.strides)
        return base.as_strided(self.shape, self.strides, start // base.itemsize).detach()


def _view(x: Tensor, base_address: int) -> _View:
    return _View(x.dtype, x.shape, x.stride(), x.data_ptr() - base_address)


class _Results:
    """Makes each replay's results: copies, what is lent, numbers, and views of copies and arguments."""

    def __init__(
        self,
        results: Sequence[Any],
        inputs: Sequence[Any],
        lendable: Collection[int],
        stream: Stream,
        pool: Pool,
    ) -> None:
        storage_id = torch_private.storage_id()
        given = {storage_id(x): i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.numel()}
        groups: dict[int, list[int]] = {}
        self._numbers: dict[int, Any] = {}
        self._of_arguments: dict[int, tuple[int, _View]] = {}
        for position, x in enumerate(results):
            if x is None or is_number(x):
                self._numbers[position] = x
            elif not is_plain_tensor(x) or x.device != stream.device:
                raise Uncapturable("a result is not a plain tensor on the GPU")
            elif x.numel() and storage_id(x) in given:
                slot = given[storage_id(x)]
                self._of_arguments[position] = slot, _view(x, inputs[slot].data_ptr())
            else:
                groups.setdefault(storage_id(x) if x.numel() else -1 - position, []).append(position)

        sources: dict[int, Tensor] = {}  # by position, which is negative for the base of several results
        lent: dict[int, Tensor] = {}
        self._of_copies: dict[int, tuple[int, _View]] = {}
        for positions in groups.values():
            first = results[positions[0]]
            storage: Any = unowned_storage(first)
            if first.numel() and all(position in lendable for position in positions):
                storage.pool_owner = pool.owner  # The memory lasts for as long as autograd holds it.
                lent.update({position: on_storage(storage, results[position]) for position in positions})
            elif len(positions) == 1 and is_dense(first) and not first.storage_offset():
                sources[positions[0]] = on_storage(storage, first)
            elif not first.numel():
                sources[positions[0]] = torch.empty_like(first)
            else:
                views = {i: (len(sources), _view(results[i], storage.data_ptr())) for i in positions}
                self._of_copies.update(views)
                dtype = (
                    first.dtype if all(results[i].dtype == first.dtype for i in positions) else torch.uint8
                )
                sources[-1 - len(sources)] = torch.empty(0, dtype=dtype, device=first.device).set_(storage)

        self._sources = list(sources.values())
        self._forms = [(tuple(x.shape), x.stride(), x.dtype) for x in self._sources]
        self._empty, self._copy = stream.allocator(), copier(self._sources)
        self.loan = Loan(list(lent.values())) if lent else None
        if lent:
            stream.lent.update(addresses := [x.data_ptr() for x in lent.values()])
            weakref.finalize(pool, stream.lent.difference_update, addresses)
        made = [*sources, *lent, *self._numbers, *self._of_copies, *self._of_arguments]
        self._in_order = picker(
            sorted(range(len(made)), key=made.__getitem__)[-len(results) :] if results else []
        )

    def make(self, arguments: Sequence[Any]) -> list[Any]:
        made = list(itertools.starmap(self._empty, self._forms))
        self._copy(made, self._sources)
        if self.loan:
            made += self.loan.tensors
        made += self._numbers.values()
        made += [view.of(made[number]) for number, view in self._of_copies.values()]
        made += [view.of(arguments[slot]) for slot, view in self._of_arguments.values()]
        return list(self._in_order(made))
