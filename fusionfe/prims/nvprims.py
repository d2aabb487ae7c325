"""`torch.ops.nvprims`: the prims that can be fused, and the two ways to get a graph of them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode, resolve_name

from fusionfe import torch_private
from fusionfe.prims.rules import ruled_ops
from fusionfe.prims.traced import SYMBOLIC, example

aten = torch.ops.aten
_RefsMode = torch_private.prims_context_module().TorchRefsMode  # Its import also defines the prims.
_library = torch.library.Library("nvprims", "FRAGMENT")

# What each nvprim does. This is its kernel, and tracing for the executor replaces the op by it.
MEANINGS: dict[Any, Callable[..., Any]] = {}
# For torch's ops, the nvprim that takes the same arguments.
_NVPRIMS: dict[Any, Any] = {}


def _define(schema: str, meaning: Callable[..., Any], *same_as: Any) -> Any:
    _library.define(schema)
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.nvprims, packet), overload or "default")
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    _library.impl(name, torch_private.refusing_backward(op), "Autograd")
    torch.library.register_fake(op, meaning, lib=_library)
    MEANINGS[op] = meaning
    _NVPRIMS.update(dict.fromkeys(same_as, op))
    return op


def _var_mean(
    x: Tensor, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if correction is not None and unbiased is not None:
        raise RuntimeError("var_mean takes either unbiased or correction, not both")
    return aten.var_mean.correction(
        x, dim, correction=0 if unbiased is False else correction, keepdim=keepdim
    )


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
        aten.native_batch_norm.default,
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
            node.target = _NVPRIMS.get(node.target, node.target)
    return GraphModule(module, graph)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and input.numel() == input.shape[1]:
        raise ValueError(f"batch_norm needs more than one value a channel to train, got {tuple(input.shape)}")
    return _nvprims.native_batch_norm(
        input, weight, bias, running_mean, running_var, training, momentum, eps
    )[0]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.batch_norm: _batch_norm,
    torch.native_batch_norm: _nvprims.native_batch_norm,
    aten.native_batch_norm: _nvprims.native_batch_norm,
    torch.var_mean: _nvprims.var_mean,
    Tensor.copy_: lambda dest, source, non_blocking=False: _nvprims.copy_to(dest, source),
}


class _PrimsSeen(TorchFunctionMode):
    def __init__(self) -> None:
        self.prims: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "prims":
            self.prims.add(func)
        return func(*args, **(kwargs or {}))


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        sizes, strides = list(map(example, value.shape)), list(map(example, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
    return example(value) if isinstance(value, SYMBOLIC) else value


def _needs_other_prims(mode: Any, func: Any, reference: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Tries a function's definition in prims on fake tensors."""
    try:
        with torch_private.isolated_fake_mode():
            args, kwargs = torch_private.pytree().tree_map(_stand_in, (args, kwargs))
            with _PrimsSeen() as seen, _RefsMode():
                reference(*args, **kwargs)
    except Exception:  # The function itself either supports these arguments or says what is wrong with them.
        return True
    return not seen.prims <= _NVPRIMS.keys()


class TorchRefsNvfuserCapabilityMode(_RefsMode):  # type: ignore[misc, valid-type]
    """Runs each torch function as nvprims if they can express it. Use it around `make_fx`.

    Other functions stay ATen ops, and so do those named in `skip_ops` (such as "torch.sigmoid") and those
    that autograd must differentiate, as nvprims have no derivatives.
    """

    def __init__(self, *, skip_ops: Iterable[str] = ()) -> None:
        super().__init__(should_fallback_fn=_needs_other_prims)
        self.skip_ops = frozenset(skip_ops)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = torch_private.pytree().tree_leaves((args, kwargs))
        needs_grad = torch.is_grad_enabled() and any(
            isinstance(x, Tensor) and x.requires_grad for x in operands
        )
        if needs_grad or (self.skip_ops and resolve_name(func) in self.skip_ops):
            return func(*args, **kwargs)
        if nvprim := _NVPRIMS.get(func) or _FUNCTIONS.get(func):
            return nvprim(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)
