"""Turns updates of parts of an input back into writes that touch only those parts.

Functionalisation spells `x[0, 2:3] = v` as

    row = select(x, 0, 0)
    new_row = slice_scatter(row, v, 0, 2, 3)
    new_x = select_scatter(x, new_row, 0, 0)
    copy_(x, new_x)

which copies all of `x`. Each of these tensors equals a view of `x`'s memory at some version of its contents:
`row` at the first, and the other two after one write. Once that is known of the source of the `copy_`, the
writes that lead to its version can be made in place, and each tensor can be replaced by its view.
"""

import itertools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.fx.editing import Before, calls
from fusionfe.fx.placement import has_effects
from fusionfe.fx.rules import rule_for
from fusionfe.fx.rules.scatters import is_selection
from fusionfe.fx.traced import (
    arguments,
    example,
    has_unknown_size,
    is_dense,
    is_view,
    leaves,
    memory_order,
    same,
    same_shape,
    tensors_in,
    traced,
)

aten = torch.ops.aten
# Each replaces what the view selects. After the new values, it takes the view's arguments.
_VIEW_OF_SCATTER = {
    aten.as_strided_scatter.default: aten.as_strided.default,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}
_IN_PLACE = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.index_fill.int_Tensor: aten.index_fill_.int_Tensor,
    aten.index_put.default: aten.index_put_.default,
    aten.index_reduce.default: aten.index_reduce_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
}
_BY_OFFSET = (aten.as_strided.default, aten.as_strided_scatter.default)


def update_in_place(graph: Graph, aliases: Collection[int], strict: bool) -> None:
    """For a functional graph whose written inputs overlap no others.

    `aliases` are the positions of the results that are meant to share an input's memory. With `strict`, no
    op that could be fused is given to ATen.
    """
    for write in list(calls(graph, aten.copy_.default)):
        dest = write.all_input_nodes[0]
        if dest.op == "placeholder" and torch_private.has_strides(traced(dest)):
            _Update(write, aliases, strict).rewrite()


@dataclass(frozen=True, eq=False)
class _Window:
    """A view of the input's memory."""

    fake: Any  # a list of tensors after a split
    outer: "_Window | None"  # holds all of its elements

    def lies_in(self, other: "_Window") -> bool:
        window: _Window | None = self
        while window and not same_view(window.fake, other.fake):
            window = window.outer
        return window is not None


@dataclass(frozen=True, eq=False)
class _Write:
    """It stands for the version of the input's contents after it, too. None is the first version."""

    node: Node
    window: _Window
    previous: "_Write | None"


def _history(version: _Write | None) -> Iterator[_Write]:
    while version:
        yield version
        version = version.previous


class _Update:
    def __init__(self, final: Node, aliases: Collection[int], strict: bool) -> None:
        self._final, self._aliases, self._strict = final, aliases, strict
        self._input = final.all_input_nodes[0]
        self._whole = _Window(traced(self._input), None)
        self._windows = {self._input: self._whole}
        self._versions: dict[Node, _Write | None] = {self._input: None}

    def rewrite(self) -> None:
        graph, source = self._final.graph, self._final.all_input_nodes[-1]
        if not _comes_from_scatter(source):
            return
        for node in list(graph.nodes):
            if node.op == "call_function" and node.args and node.all_input_nodes[:1] == [node.args[0]]:
                self._follow(node)
        if source not in self._windows or not same_view(self._windows[source].fake, self._whole.fake):
            return
        writes = list(_history(self._versions[source]))[::-1]
        ends = dict(zip([None, *writes], [*(write.node for write in writes), None]))
        # Tensors of other versions never reach the input, and so stay as they are.
        views = {node: ends[version] for node, version in self._versions.items() if version in ends}
        late = self._late_reads(views, {write.node for write in writes})
        if late is None:
            return
        for (node, end), readers in late.items():
            _hoist(node, end)
            snapshot = Before(end).call(aten.clone.default, node)
            for reader in readers:
                _replace_read(reader, node, snapshot, keep_first=reader in views)
        for write in writes:
            self._emit(write, views)
        Before(self._final).replace_with(self._input)
        for node in reversed(views):
            if _is_scatter(node):
                Before(node).replace_with(node.all_input_nodes[0])
            else:
                node.meta["val"] = self._windows[node].fake

    def _follow(self, node: Any) -> None:
        """Notes the window and the version of a view or a scatter of a tensor that has them."""
        base = node.args[0]
        if base not in self._windows or not (is_any_view(node) or _is_scatter(node)):
            return
        window, version = self._windows[base], self._versions[base]
        if node.target in _BY_OFFSET and not self._is_all_memory(window):
            return
        if is_any_view(node):
            if inner := self._view(window, node.target, node.args[1:], node.kwargs):
                self._windows[node], self._versions[node] = inner, version
            return
        if may_overlap(window.fake):
            return
        if node.target in _IN_PLACE:
            if _is_better_in_place(node):
                self._windows[node], self._versions[node] = window, _Write(node, window, version)
            return
        part = self._view(window, _VIEW_OF_SCATTER[node.target], node.args[2:], node.kwargs)
        if part is None or may_overlap(part.fake):
            return
        _skip_copy(node)
        is_there = self._is_in_place(node.args[1], part, version)
        self._windows[node] = window
        self._versions[node] = self._versions[node.args[1]] if is_there else _Write(node, part, version)

    def _view(self, window: _Window, op: Any, args: Any, kwargs: Any) -> _Window | None:
        with torch_private.fake_mode_of(self._whole.fake), torch_private.python_dispatcher():
            try:
                fake = op(window.fake, *map_arg(args, traced), **map_arg(kwargs, traced))
            except (RuntimeError, ValueError):  # The input's strides forbid what those of a copy allowed.
                return None
        if any(map(has_unknown_size, tensors_in(fake))):
            return None
        return _Window(fake, self._whole if op in _BY_OFFSET else window)

    def _is_all_memory(self, window: _Window) -> bool:
        """Whether an offset means the same element in the input as in a copy of the window."""
        whole = self._whole.fake
        is_plain = is_dense(whole) and same(whole.storage_offset(), 0)
        return is_plain and same_view(window.fake, whole)

    def _is_in_place(self, node: Node, part: _Window, since: _Write | None) -> bool:
        """Whether the node is `part` itself, and the writes since that version have changed nothing else."""
        if node not in self._windows or not same_view(self._windows[node].fake, part.fake):
            return False
        for write in _history(self._versions[node]):
            if write is since:
                return True
            if not write.window.lies_in(part):
                return False
        return since is None

    def _late_reads(
        self, views: dict[Node, Node | None], writes: set[Node]
    ) -> dict[tuple[Node, Node], list[Node]] | None:
        """The readers of each view that come after the write that ends its version, by view and write.

        They will read a copy. None if that saves nothing, or if a view is put to another use than reading.
        """
        late: dict[tuple[Node, Node], list[Node]] = {}
        for node, end in views.items():
            is_first = self._versions[node] is None
            for user in node.users:
                if user is self._final or (
                    user in views and not (user in writes and node in _operands(user))
                ):
                    continue
                if user.op == "output":
                    places = [i for i, result in enumerate(leaves(user.args)) if result is node]
                    if not is_first and not all(i in self._aliases for i in places):
                        return None
                elif is_any_view(user) or _may_write(user, node) or (is_first and user > self._final):
                    return None
                elif end and user > end and tensors_in(traced(user)):
                    if not _can_hoist(node, end) or same(traced(node).numel(), self._whole.fake.numel()):
                        return None
                    late.setdefault((node, end), []).append(user)
                elif end and user > end and not reads_only_sizes(user):
                    return None
        return late

    def _emit(self, write: _Write, views: Collection[Node]) -> None:
        node: Any = write.node
        edit, base = Before(node), node.args[0]
        # ATen refuses to read and write the same memory in one op.
        args, kwargs = map_arg(
            (node.args[1:], node.kwargs),
            lambda x: edit.call(aten.clone.default, x) if x in views else x,
        )
        if (
            node.target in _IN_PLACE
            and _is_fused(node)
            and (self._strict or not _needs_copy(node, write.window.fake))
        ):
            # The compiler makes a scatter in place if it is written to where its base was read.
            edit.node(
                aten.copy_.default,
                (base, edit.node(node.target, (base, *args), traced(node), **kwargs)),
                write.window.fake,
            )
        elif node.target in _IN_PLACE:
            edit.node(_IN_PLACE[node.target], (base, *args), write.window.fake, **kwargs)
        else:
            part = edit.node(_VIEW_OF_SCATTER[node.target], (base, *args[1:]), write.window.fake, **kwargs)
            edit.node(aten.copy_.default, (part, args[0]), write.window.fake)


def is_any_view(node: Node) -> bool:
    """Also a part of a split, and an op such as `_unsafe_view` whose schema does not say so."""
    if node.target is operator.getitem:
        return is_any_view(node.all_input_nodes[0])
    rule = rule_for(node.target)
    return is_view(node.target) or bool(rule and rule.is_view)


def _is_scatter(node: Node) -> bool:
    return node.target in _VIEW_OF_SCATTER or node.target in _IN_PLACE


def _comes_from_scatter(node: Node) -> bool:
    while is_any_view(node):
        node = node.all_input_nodes[0]
    return _is_scatter(node)


def _is_fused(node: Node) -> bool:
    rule, (args, kwargs) = rule_for(node.target), arguments(node)
    return rule is not None and not (rule.unless and rule.unless(*args, **kwargs))


def _is_better_in_place(node: Node) -> bool:
    """Unless it passes over all elements anyway."""
    (x, where, *rest), _ = arguments(node)
    if not _is_fused(node):
        return True
    if node.target is aten.index_put.default:
        return all(index is None or index.dtype != torch.bool for index in where)
    return "scatter" not in str(node.target) or not is_selection(x.shape, where, rest[0].shape, is_input=True)


def _needs_copy(node: Any, x: torch.Tensor) -> bool:
    """Whether its indexed dims cannot be viewed as one."""
    dims = (
        [d for d, index in enumerate(node.args[1]) if index is not None]
        if node.target is aten.index_put.default
        else []
    )
    return not all(same(x.stride(a), x.stride(b) * x.shape[b]) for a, b in itertools.pairwise(dims))


def _operands(scatter: Node) -> list[Node]:
    """All but the tensor that it updates."""
    found: list[Node] = []
    map_arg((scatter.args[1:], scatter.kwargs), found.append)
    return found


def _replace_read(reader: Node, old: Node, new: Node, keep_first: bool) -> None:
    first = reader.args[0]
    reader.replace_input_with(old, new)
    if keep_first:
        reader.update_arg(0, first)


def _skip_copy(scatter: Any) -> None:
    """`x[i] += v` ends by assigning `x[i]` to itself, which shows once this copy is out of the way."""
    copy = scatter.args[1]
    if copy.target is aten.copy.default and isinstance(copy.args[1], Node) and len(copy.users) == 1:
        a, b = traced(copy), traced(copy.args[1])
        if (
            isinstance(b, torch.Tensor)
            and (a.dtype, a.device) == (b.dtype, b.device)
            and same_shape(a.shape, b.shape)
        ):
            Before(copy).replace_with(copy.args[1])


def _may_write(user: Node, node: Node) -> bool:
    if user.target is aten.copy_.default:
        return user.args[0] is node
    is_op = torch_private.is_op_overload(user.target)
    return torch_private.mutates_arguments(user.target) if is_op else has_effects(user)


def reads_only_sizes(node: Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default)


def _can_hoist(node: Node, end: Node) -> bool:
    """Whether the node is there before `end`, or is a view that can be made by then."""
    return node < end or (is_any_view(node) and all(_can_hoist(x, end) for x in node.all_input_nodes))


def _hoist(node: Node, end: Node) -> None:
    if node > end:
        for operand in node.all_input_nodes:
            _hoist(operand, end)
        end.prepend(node)


def same_view(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or (a.dtype, a.is_conj(), a.is_neg()) != (
        b.dtype,
        b.is_conj(),
        b.is_neg(),
    ):
        return False
    if not same_shape(a.shape, b.shape) or not same(a.storage_offset(), b.storage_offset()):
        return False
    return all(same(size, 1) or same(s, t) for size, s, t in zip(a.shape, a.stride(), b.stride()))


def may_overlap(x: torch.Tensor) -> bool:
    """Whether two of its elements may be one in memory, as after `expand`."""
    reach = 0
    for dim in reversed(memory_order(x)):
        size, stride = example(x.shape[dim]), example(x.stride(dim))
        if size > 1 and stride <= reach:
            return True
        reach += max(size - 1, 0) * stride
    return False
