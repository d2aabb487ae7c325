"""Proves that nothing in Dynamo's graph can change a tensor.

Writes are still implicit there, and a version counter misses those through `.data`, `_foreach` ops and custom
kernels. So the proof rests on a list of harmless calls, and any other call that can reach the memory ends it.
"""

from collections.abc import Iterable

from torch.fx import Node

from fusionfe.backend.workarounds.pitfalls import name_of

_MODULES = ("_operator", "torch", "torch._C._nn", "torch.nn.functional")
# These only read their arguments. The result has memory of its own.
_COMPUTING = """
    abs add addmm all and_ any arange baddbmm bmm cat clamp clone concat conv1d conv2d cos cumsum diff div
    embedding empty eq exp flip floordiv full full_like gather ge gelu gt index_select invert layer_norm le
    linear logical_and logical_not logical_or lt masked_fill matmul max mean min mm mod mul ne neg new_empty
    new_full new_ones new_zeros ones ones_like or_ outer pow repeat repeat_interleave rms_norm roll rsqrt
    scaled_dot_product_attention sigmoid sin size softmax sqrt stack sub sum tanh tensor tril triu truediv
    where zeros zeros_like bitwise_and bitwise_not bitwise_or rsub xor
    __and__ __eq__ __ge__ __gt__ __invert__ __le__ __lt__ __ne__ __or__
"""
# These only read their arguments too, but the result may share the first one's memory.
_VIEWING = """
    bfloat16 bool chunk contiguous expand expand_as flatten float getitem half int long narrow permute reshape
    select split squeeze t to transpose type_as unbind unflatten unsqueeze view view_as
"""
_IS_VIEW = dict.fromkeys(_COMPUTING.split(), False) | dict.fromkeys(_VIEWING.split(), True)


def only_reads(node: Node) -> bool:
    """Whether the node is a call that is known to change none of its arguments."""
    if name_of(node) == "embedding" and node.kwargs.get("max_norm", [*node.args[3:], None][0]) is not None:
        return False  # It scales the rows that it reads, in place.
    is_torchs = node.op == "call_method" or getattr(node.target, "__module__", None) in _MODULES
    return is_torchs and name_of(node) in _IS_VIEW and bool(node.args) and "out" not in node.kwargs


def never_change(nodes: Iterable[Node]) -> bool:
    """Whether these tensors keep their values, layouts and autograd history to the end of the graph."""
    stack, seen = list(nodes), set()
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op == "placeholder":  # Any two arguments may share memory in a later call.
            stack += node.graph.find_nodes(op="placeholder")
        elif not only_reads(node):
            return False
        elif _IS_VIEW[name_of(node)]:
            stack += node.all_input_nodes[:1]
        for user in node.users:
            if user.op != "output" and not only_reads(user):
                return False
            if user.op != "output" and _IS_VIEW[name_of(user)] and user.args[0] is node:
                stack.append(user)
    return True
