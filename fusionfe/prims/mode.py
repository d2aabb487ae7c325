"""`TorchRefsNvfuserCapabilityMode`, which records torch's functions as nvprims.

torch's own function is always the one that is called, so it binds and checks the arguments. The ATen ops that
it comes down to are then replaced, each only if its definition in prims is seen to behave as the op does.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from fusionfe import torch_private
from fusionfe.fx.traced import SYMBOLIC, example, is_random, is_view, tensors_in
from fusionfe.prims.nvprims import NVPRIMS

aten, nvprims = torch.ops.aten, torch.ops.nvprims
_RefsMode = torch_private.prims_context_module().TorchRefsMode
_pytree = torch_private.pytree()

# These have no definition in prims, but an nvprim of their own.
_FUNCTIONS = {torch.nn.functional.batch_norm, torch.batch_norm, torch.native_batch_norm}
_FUNCTIONS |= {torch.var_mean, Tensor.copy_}


class TorchRefsNvfuserCapabilityMode(_RefsMode):  # type: ignore[misc, valid-type]
    """Runs each torch function as nvprims if they can express it. Use it around `make_fx`.

    Other functions stay ATen ops, and so do those named in `skip_ops` (such as "torch.sigmoid") and those
    that autograd must differentiate, as nvprims have no derivatives.
    """

    def __init__(self, *, skip_ops: Iterable[str] = ()) -> None:
        super().__init__()
        self.skip_ops = frozenset(skip_ops)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        if needs_grad or (self.skip_ops and resolve_name(func) in self.skip_ops):
            return func(*args, **kwargs)
        if func in NVPRIMS and func.namespace == "prims":
            return NVPRIMS[func](*args, **kwargs)
        is_replaced = func in _FUNCTIONS or torch_private.has_reference(func)
        with torch_private.intercepting_ops(_lower) if is_replaced else nullcontext():
            return func(*args, **kwargs)


def _lower(op: Any, args: Any, kwargs: Any) -> Any:
    if getattr(op, "namespace", None) != "aten":
        return op(*args, **kwargs)
    if op is aten.copy_.default and isinstance(args[1], Tensor):
        return nvprims.copy_to(*args[:2])
    if op in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default):
        return nvprims.native_batch_norm(*args)
    if op is aten._native_batch_norm_legit.no_stats:
        return nvprims.native_batch_norm(*args[:3], None, None, *args[3:])
    if op is aten._native_batch_norm_legit_no_training.default:
        return nvprims.native_batch_norm(*args[:5], False, *args[5:])
    if op is aten.cudnn_batch_norm.default:
        return *nvprims.native_batch_norm(*args), _no_workspace(args[0].device)
    if op is aten.empty.memory_format and kwargs.get("dtype") is torch.uint8 and args[0] == [0]:
        return _no_workspace(kwargs.get("device", torch.device("cpu")))
    if op in NVPRIMS:
        return NVPRIMS[op](*args, **kwargs)
    if torch_private.is_composite(op):  # In inference mode these arrive whole.
        with torch_private.intercepting_ops(_lower):
            return op.decompose(*args, **kwargs)
    definition = torch_private.definition_in_prims(op)
    if definition is None or not _is_equivalent(op, definition, args, kwargs):
        return op(*args, **kwargs)
    with _AsNvprims(), _RefsMode():
        return definition(*args, **kwargs)


def _no_workspace(device: torch.device) -> Tensor:
    """What batch norm makes in place of cuDNN's."""
    return nvprims.empty([0], dtype=torch.uint8, device=device, requires_grad=False)


class _AsNvprims(TorchFunctionMode):
    def __init__(self) -> None:
        self.prims: set[Any] = set()  # those seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "prims":
            self.prims.add(func)
        elif func is Tensor.copy_:
            return nvprims.copy_to(*args[:2])
        return NVPRIMS.get(func, func)(*args, **(kwargs or {}))


def _is_equivalent(op: Any, definition: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether nvprims suffice, the op accepts these arguments, and both give the same kind of results."""
    operands = tensors_in([args, list(kwargs.values())])
    writes = torch_private.mutates_arguments(op)
    if torch_private.has_out_argument(op) or torch.Tag.inplace_view in op.tags:
        return False
    if not all(map(torch_private.has_strides, operands)):
        return False
    if writes and len(set(map(torch_private.storage_id(), operands))) < len(operands):
        return False  # ATen decides which overlaps it allows.
    try:
        with torch_private.isolated_fake_mode():
            fakes = _pytree.tree_map(_stand_in, (args, kwargs))
            with _AsNvprims() as seen, _RefsMode():
                results = definition(*fakes[0], **fakes[1])
            ours = _described(results, fakes)
        # Many checks are only in the real kernels, but those must not be made to allocate, or to draw.
        is_real = operands and not any(map(torch_private.fake_mode_of, operands)) and not is_random(op)
        with torch_private.without_modes() if is_real else torch_private.isolated_fake_mode():
            trial = _pytree.tree_map(_stand_in if writes or not is_real else lambda x: x, (args, kwargs))
            if is_real and writes:
                for copy, x in zip(tensors_in([trial[0], list(trial[1].values())]), operands):
                    copy.copy_(x)
            eagers = _described(op(*trial[0], **trial[1]), trial)
    except Exception:  # The op itself either supports these arguments or says what is wrong with them.
        return False
    # `as_strided` would tie a view of an input to the offset that the input has now.
    is_pinned = (
        is_view(op) and op is not aten.as_strided.default and torch.ops.prims.as_strided.default in seen.prims
    )
    return ours == eagers and seen.prims <= NVPRIMS.keys() and not is_pinned


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        sizes, strides = list(map(example, value.shape)), list(map(example, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
    return example(value) if isinstance(value, SYMBOLIC) else value


def _described(results: Any, arguments: Any) -> list[Any]:
    """The results' types and layouts, and whether each is an argument or a view of one."""
    operands, storage = tensors_in(_pytree.tree_leaves(arguments)), torch_private.storage_id()
    return [
        (
            x.dtype,
            x.device,
            x.shape,
            [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()],
            any(x is operand for operand in operands),
            any(storage(x) == storage(operand) for operand in operands),
        )
        if isinstance(x, Tensor)
        else x
        for x in _pytree.tree_leaves(results)
    ]
