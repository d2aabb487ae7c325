"""Keeps a compiled forward's arguments, from which a backward with `create_graph=True` starts again."""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fusionfe import torch_private
from fusionfe.fx.editing import outputs, reachable
from fusionfe.fx.rules import rule_for
from fusionfe.fx.traced import is_dense, traced

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def unread_inputs(forward: Graph, first_saved: int) -> list[int]:
    """The positions of those on which nothing saved depends, such as a residual that is only added.

    No derivative of any order reads them, so zeros serve as well, unless an op might refuse those.
    """
    saved = filter(None, outputs(forward)[first_saved:])
    calls = (node for node in forward.nodes if node.op == "call_function")
    picky = [x for x in calls if not (rule_for(x.target) or x.target in (*_PRODUCTS, operator.getitem))]
    needed = reachable([*saved, *picky], lambda node: node.all_input_nodes)
    return [
        position
        for position, node in enumerate(forward.find_nodes(op="placeholder"))
        if node not in needed and torch_private.has_strides(x := traced(node))
        if x.is_floating_point() and x.ndim and is_dense(x)
    ]


class InputKinds:
    """Which arguments of a graph need care. Dynamo's guards keep that the same from call to call."""

    def __init__(self, args: Sequence[Any], written: Container[int], unread: Container[int]) -> None:
        tensors = [i for i, x in enumerate(args) if i not in written and isinstance(x, Tensor)]
        self.unread = [i for i in tensors if i in unread and not isinstance(args[i], torch.nn.Parameter)]
        self.unwritten = [i for i in tensors if i not in self.unread]
        self.not_parameters = [i for i in self.unwritten if not isinstance(args[i], torch.nn.Parameter)]


class KeptInputs:
    """Activations go through saved-tensor hooks, so that checkpointing and offloading free them."""

    def __init__(self, args: Sequence[Any], kinds: InputKinds, saved_at: Mapping[int, int]) -> None:
        """`saved_at` maps the arguments that the compiled function saves anyway to their index there."""
        self._args, self._kinds = list(args), kinds
        self._versions = self._present_versions()
        self._saved_anyway: dict[int, int] = {}
        self._saved_here: list[int] = []
        for position in kinds.unread:
            x = args[position]
            self._args[position] = x.shape, x.stride(), x.dtype, x.device
        for position in kinds.not_parameters:
            if _costs_nothing_to_hold(x := args[position]):
                continue
            if not (x.requires_grad or torch_private.has_saved_tensor_hooks()):
                self._args[position] = x.detach()  # It has no history to keep, and no hook to go through.
                continue
            self._args[position] = _without_memory(x)
            if position in saved_at and not torch_private.is_view(x):  # A view is saved without its history.
                self._saved_anyway[position] = saved_at[position]
            else:
                self._saved_here.append(position)
        if self._saved_here:
            with torch.enable_grad():  # The graph may have turned it on for itself.
                anchor = torch.empty(0, device="cpu", requires_grad=True)
                self._handle = _Save.apply(anchor, *(args[i] for i in self._saved_here))[0]

    def first_changed(self) -> int | None:
        """The position of an argument that has been written to since."""
        versions = zip(self._kinds.unwritten, self._versions, self._present_versions())
        return next((position for position, was, now in versions if was != now), None)

    def _present_versions(self) -> list[int | None]:
        return torch_private.versions_of(list(map(self._args.__getitem__, self._kinds.unwritten)))

    def unpack(self, node: Any) -> list[Any]:
        """The arguments, with the history that they had. `node` is that of the compiled function."""
        found = dict(zip(self._saved_here, self._handle.grad_fn.saved_tensors)) if self._saved_here else {}
        saved = node.saved_tensors if self._saved_anyway else ()
        found |= {position: saved[index] for position, index in self._saved_anyway.items()}
        for position in self._kinds.unread:
            shape, strides, dtype, device = self._args[position]
            found[position] = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        return [found.get(position, x) for position, x in enumerate(self._args)]


def _costs_nothing_to_hold(x: Tensor) -> bool:
    """Autograd holds its leaves, as a module does its parameters. Inference tensors cannot be saved."""
    if x.is_leaf and x.requires_grad:
        return True
    is_number = not x.ndim and not x.requires_grad and not torch_private.is_view(x)
    return is_number or x.is_inference()


def _without_memory(x: Tensor) -> Tensor:
    """An empty tensor that shares x's version counter. Autograd checks none where a hook has packed x."""
    alias = x.detach()
    alias.data = alias.new_empty(0)
    return alias


class _Save(torch.autograd.Function):
    """Saves aliases of its arguments, as a later `x += result` would tie x and the graph into a cycle."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Any:
        aliases = [x.detach() for x in tensors]
        ctx.save_for_backward(*aliases)
        ctx.mark_non_differentiable(*(alias for alias, x in zip(aliases, tensors) if not x.requires_grad))
        ctx.set_materialize_grads(False)
        return anchor.detach(), *aliases

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: Any) -> Any:
        return None, *grads
