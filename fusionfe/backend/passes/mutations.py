"""Gives an op that writes to an argument that very tensor, where nothing needs its old value.

Functionalisation spells a call of a custom op with `mutates_args` as

    _, new = auto_functionalized_v2(store_row, row=row, _all_bases=[cache], _cache_base_index=0)
    copy_(cache, new)

which copies the whole cache out and back. This pass makes it `store_row(cache, row)` again, with a clone only
of what is still read afterwards. A user's Triton kernel is treated alike.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.passes.updates import is_any_view, may_overlap, reads_only_sizes, same_view
from fusionfe.fx.editing import Before
from fusionfe.fx.traced import has_unknown_size, is_dense, leaves, op_name, plain, tensors_in, traced

aten = torch.ops.aten
WRAPPED_WRITES = _CUSTOM_OP, _TRITON_KERNEL = "auto_functionalized_v2", "triton_kernel_wrapper_functional"


def mutate_in_place(graph: Graph, aliases: Collection[int] | None) -> None:
    """For a functional graph whose written inputs overlap no others.

    `aliases` are the positions of the results that are meant to share an input's memory. None says that
    inputs may overlap, so that they are left alone.
    """
    calls = [node for node in graph.nodes if _is_custom_op(node) or _is_triton_kernel(node)]
    for node in calls:
        if all(user.target is operator.getitem for user in node.users):
            _rewrite(node, aliases)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default) if calls else ():
        dest, source = write.args[:2]
        if isinstance(source, Node) and _root(source) is dest and same_view(traced(source), traced(dest)):
            Before(write).replace_with(dest)


def _is_custom_op(node: Node) -> bool:
    is_wrapped = op_name(node) == _CUSTOM_OP and torch_private.is_op_overload(node.args[0])
    return is_wrapped and bool(node.kwargs.get("_all_bases"))  # Without any, it makes its `out` itself.


def _is_triton_kernel(node: Node) -> bool:
    return op_name(node) == _TRITON_KERNEL


def _written(node: Any) -> dict[Any, Node]:
    """The tensors that it copies, by the index of each one's new value among its results."""
    if _is_triton_kernel(node):
        return {name: node.kwargs["kwargs"][name] for name in node.kwargs["tensors_to_clone"]}
    bases = node.kwargs["_all_bases"]
    return dict(enumerate(bases, len(traced(node)) - len(bases)))


def _rewrite(node: Any, aliases: Collection[int] | None) -> None:
    written, edit = _written(node), Before(node)
    if not all(isinstance(x, Node) and torch_private.has_strides(traced(x)) for x in written.values()):
        return
    if any(has_unknown_size(traced(x)) for x in written.values()):
        return
    given = {
        index: x if _can_overwrite(x, node, index, aliases) else _copy(edit, x)
        for index, x in written.items()
    }
    if _is_triton_kernel(node):
        kwargs = {name: x for name, x in node.kwargs.items() if name != "tensors_to_clone"}
        kwargs["kwargs"] = {**kwargs["kwargs"], **given}
        call, returns = (
            edit.node(torch.ops.higher_order.triton_kernel_wrapper_mutation, (), None, **kwargs),
            0,
        )
        call.meta.update(has_effects=True, writes=list(given))
    else:
        op, bases = node.args[0], list(given.values())
        starts = [plain(traced(node)[index].storage_offset()) for index in given]
        args, kwargs = torch_private.unwrapped_call(
            op, node.kwargs, lambda index, view: _viewed(edit, bases[index], starts[index], view)
        )
        returns = torch_private.result_count(op)
        value = traced(node)[:returns] if returns > 1 else traced(node)[0]
        call = edit.node(op, args, value)
        call.kwargs = kwargs
        call.meta.update({key: node.meta[key] for key in ("unbacked_bindings",) if key in node.meta})
    for user in list(node.users):
        if user.args[1] in given:
            Before(user).replace_with(given[user.args[1]])
        elif returns > 1:
            user.update_arg(0, call)
        else:
            Before(user).replace_with(call)
    node.graph.erase_node(node)


def _copy(edit: Before, x: Node) -> Node:
    """With its strides, on which a kernel may rely."""
    return edit.call(aten.clone.default if is_dense(traced(x)) else torch_private.clone_with_strides, x)


def _viewed(edit: Before, base: Node, start: Any, view: dict[str, Any]) -> Node:
    """The argument that `view` describes, where the base was traced at the offset `start`.

    torch counts from the beginning of the storage, even for a slice of the base, which is then wrong. Nor
    does Dynamo guard on an offset. So the view is made relative to the base.
    """

    def number(op: Any, *operands: Any) -> Any:
        value = plain(op(*map_arg(operands, traced)))
        return value if isinstance(value, int) else edit.node(op, operands, value)

    def query(op: Any, value: Any, *args: int) -> Any:
        return plain(value) if isinstance(plain(value), int) else edit.node(op, (base, *args), value)

    if "slice_dim" not in view and "storage_offset" not in view:
        return edit.call(aten.alias.default, base) if view else base
    start = query(aten.sym_storage_offset.default, start)
    if "slice_dim" in view:
        dim = view["slice_dim"]
        shift = number(operator.floordiv, start, query(aten.sym_stride.int, traced(base).stride(dim), dim))
        bounds = [number(operator.sub, view[name], shift) for name in ("slice_start", "slice_end")]
        return edit.call(aten.slice.Tensor, base, dim, *bounds)
    if distance := number(operator.sub, view["storage_offset"], start):
        base = edit.call(aten.select.int, edit.call(aten.as_strided.default, base, [2], [distance]), 0, 1)
    return edit.call(aten.as_strided.default, base, view["size"], view["stride"])


def _root(node: Node) -> Node:
    while is_any_view(node):
        node = node.all_input_nodes[0]
    return node


def _can_overwrite(tensor: Node, call: Node, index: Any, aliases: Collection[int] | None) -> bool:
    root = _root(tensor)
    if may_overlap(traced(tensor)):
        return False
    last: Any = None
    if root.op == "placeholder":
        last = _final_write(root, call, index)
        if aliases is None or last is None:
            return False
    elif not _owns_its_memory(root):
        return False
    old = _sharing([root])  # Other operands of the call may be among them, as they were in eager.
    for node in old:
        for user in node.users:
            is_harmless = user in old or reads_only_sizes(user) or (user is last and user.args[1] is not node)
            if user > call and not is_harmless and not (last and _is_alias_result(node, user, aliases)):
                return False
    if last is None:
        return True
    # The new value will lie in the input, which is written again at the end, and by the caller later on.
    new = _sharing([user for user in call.users if user.args[1] == index])
    is_final = last.args[1] in new
    for node in new:
        for user in node.users:
            if user.op == "output":
                if not _is_alias_result(node, user, aliases):
                    return False
            elif user > last and not is_final and not reads_only_sizes(user):
                return False
    return True


def _is_alias_result(node: Node, user: Node, aliases: Collection[int] | None) -> bool:
    places = [i for i, result in enumerate(leaves(user.args)) if result is node]
    return user.op == "output" and all(i in (aliases or ()) for i in places)


def _final_write(placeholder: Node, call: Node, index: Any) -> Node | None:
    """The `copy_` of the input's last value, if that comes from this call's update of it."""
    for write in placeholder.users:
        if write.target is aten.copy_.default and write.args[0] is placeholder and write > call:
            source: Any = write.args[1]
            while isinstance(source, Node) and source > call:
                maker = source.args[0] if source.target is operator.getitem else None
                if maker is call:
                    return write if source.args[1] == index else None
                if isinstance(maker, Node) and (_is_custom_op(maker) or _is_triton_kernel(maker)):
                    source = _written(maker).get(source.args[1])
                else:  # An update in place has the tensor as its first operand.
                    source = next(iter(source.all_input_nodes), None)
    return None


def _owns_its_memory(node: Node) -> bool:
    if node.target is torch_private.clone_with_strides:
        return True
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not torch_private.is_op_overload(maker.target) or "c10d" in op_name(maker):
        return False
    storage = torch_private.storage_id()
    operands = tensors_in([traced(x) for x in maker.all_input_nodes])
    return storage(traced(node)) not in [storage(x) for x in operands if torch_private.has_strides(x)]


def _sharing(nodes: Sequence[Node]) -> set[Node]:
    """Those, and all that may be views of them."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for user in node.users:
            if user not in found and is_any_view(user) and user.all_input_nodes[0] is node:
                found.add(user)
                pending.append(user)
    return found
