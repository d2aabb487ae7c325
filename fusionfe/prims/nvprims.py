"""`torch.ops.nvprims`: the prims that can be fused, and `to_nvprims`, which puts them into a graph."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusionfe import torch_private
from fusionfe.fx.rules import ruled_ops

aten = torch.ops.aten
torch_private.prims_context_module()  # Its import defines the prims.
_library = torch.library.Library("nvprims", "FRAGMENT")

# What each nvprim does. This is its kernel, and tracing for the executor replaces the op by it.
MEANINGS: dict[Any, Callable[..., Any]] = {}
# For torch's ops, the nvprim that takes the same arguments.
NVPRIMS: dict[Any, Any] = {}


def _define(schema: str, meaning: Callable[..., Any], *same_as: Any) -> Any:
    _library.define(schema)
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.nvprims, packet), overload or "default")
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    _library.impl(name, torch_private.refusing_backward(op), "Autograd")
    torch.library.register_fake(op, meaning, lib=_library)
    MEANINGS[op] = meaning
    NVPRIMS.update(dict.fromkeys(same_as, op))
    return op


def _var_mean(
    x: Tensor, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if correction is not None and unbiased is not None:
        raise RuntimeError("var_mean takes either unbiased or correction, not both")
    return aten.var_mean.correction(
        x, dim, correction=0 if unbiased is False else correction, keepdim=keepdim
    )


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *settings: float
) -> Any:
    """ATen's op trusts its caller, and reads or writes out of bounds otherwise."""
    if x.ndim < 2:
        raise RuntimeError(f"batch norm needs an input with a dim of channels, got shape {tuple(x.shape)}")
    for name, vector in (("running_mean", mean), ("running_var", var), ("weight", weight), ("bias", bias)):
        if vector is None and not training and name.startswith("running"):
            raise RuntimeError(f"{name} must be defined in evaluation mode")
        if vector is not None and vector.numel() != x.shape[1]:
            raise RuntimeError(f"{name} should contain {x.shape[1]} elements not {vector.numel()}")
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    return aten.native_batch_norm.default(x, weight, bias, mean, var, training, *settings)


def _define_all() -> None:
    for name in sorted(ruled_ops("prims") - {"fma"}):  # Only an import of Inductor defines `prims.fma`.
        if hasattr(torch.ops.prims, name):
            prim = getattr(torch.ops.prims, name).default
            _define(torch_private.schema_text(prim), prim, prim)
    _define(
        "copy_to(Tensor(a!) dest, Tensor source) -> Tensor(a!)",
        lambda dest, source: dest.copy_(source),
        torch.ops.prims.copy_to.default,
    )
    _define(
        "var_mean(Tensor inp, bool unbiased) -> (Tensor, Tensor)",
        lambda x, unbiased: _var_mean(x, None, unbiased),
    )
    _define(
        "var_mean.main(Tensor inp, int[1]? dim=None, bool? unbiased=None, bool keepdim=False, *, "
        "float? correction=None) -> (Tensor, Tensor)",
        _var_mean,
        aten.var_mean.correction,
    )
    # Unlike ATen's op this declares its writes, so dead-code elimination keeps it.
    _define(
        "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
        "Tensor(b!)? running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        _batch_norm,
        aten.native_batch_norm.default,
    )


_define_all()
_nvprims = torch.ops.nvprims


def to_nvprims(module: GraphModule) -> GraphModule:
    """A copy of a traced graph in which each op that has an nvprim is replaced by it."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.op == "call_function" and node.target is aten.copy_.default:
            node.target, node.args = _nvprims.copy_to.default, node.args[:2]
        elif node.op == "call_function":
            node.target = NVPRIMS.get(node.target, node.target)
    return GraphModule(module, graph)
