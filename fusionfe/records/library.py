"""What the ops that run as calls into torch compute. The reference and compiled programs both call this."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe.records import attention
from fusionfe.records.dtypes import Number, compute_dtype, convert_number, convert_tensor
from fusionfe.records.layout import dense_strides, with_strides
from fusionfe.records.program import Record


def _scan(scan: Callable[..., Any], combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, dim: int, init: Number | None) -> Tensor:
        is_exact = not (x.is_floating_point() or x.is_complex())
        result = scan(x.to(torch.int64 if is_exact else compute_dtype(x.dtype)), dim)
        if init is not None:
            result = combine(result, result.new_full((), convert_number(init, x.dtype)))
        return convert_tensor(result, x.dtype)

    return call


def _argsort(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
    keys = x.to(torch.uint8) if x.dtype is torch.bool else x
    return torch.argsort(keys, dim=dim, descending=descending, stable=stable)


def _topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    values, indices = torch.topk(
        x.to(torch.uint8) if x.dtype is torch.bool else x, k, dim, largest, is_sorted
    )
    return values.to(x.dtype), indices


def _scatter(x: Tensor, index: Tensor, source: Tensor | Number, dim: int) -> Tensor:
    if isinstance(source, Tensor):
        return torch.scatter(x, dim, index.long(), convert_tensor(source, x.dtype))
    return torch.scatter(x, dim, index.long(), convert_number(source, x.dtype))


def _index_put_accumulate(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    return torch.index_put(x, (index.long(),), convert_tensor(value, x.dtype), accumulate=True)


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *offsets.tolist()])]
    result = a.new_zeros((len(groups),) * (a.ndim == b.ndim) + (a.shape[-2], b.shape[-1]))
    for i, group in enumerate(groups):
        if b.ndim == 3:
            result[group] = a[group] @ b[i]
        elif a.ndim == 3:
            result[:, group] = a[i] @ b[:, group]
        else:
            result[i] = a[:, group] @ b[group]
    return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _declared(op: Any, results: Sequence[Any], wanted: Sequence[Any]) -> list[Tensor]:
    if len(results) != len(wanted):
        raise RuntimeError(f"{op} gave {len(results)} results, but {len(wanted)} were declared")
    for i, (x, entry) in enumerate(zip(results, wanted)):
        found = (x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else x
        if entry and found != entry[:2]:
            raise RuntimeError(f"result {i} of {op} was declared as {entry[:2]}, but is {found}")
    return [x for x, entry in zip(results, wanted) if entry]


LIBRARY: dict[str, Callable[..., Any]] = {
    "cumsum": _scan(torch.cumsum, torch.add),
    "cumprod": _scan(torch.cumprod, torch.mul),
    "cummax": _scan(lambda x, dim: torch.cummax(x, dim).values, torch.maximum),
    "cummin": _scan(lambda x, dim: torch.cummin(x, dim).values, torch.minimum),
    "argsort": _argsort,
    "topk": _topk,
    "scatter": _scatter,
    "index_put_accumulate": _index_put_accumulate,
    "matmul": torch.matmul,
    "linear": torch.nn.functional.linear,
    "grouped_mm": _grouped_mm,
    "sdpfa_fwd": attention.forward,
    "sdpfa_bwd": attention.backward,
    "aten": lambda op, args, kwargs, wanted: op(*args, **dict(kwargs)),
}


def call_library(record: Record, args: Sequence[Any]) -> list[Tensor]:
    """Runs a record whose op is in `LIBRARY`, given its args with tensors and numbers for the operands.

    The results have the recorded dtypes and storage of their own. They are row-major, or for `aten` have
    the declared strides.
    """
    return conformed(record, args, LIBRARY[record.op](*args))


def conformed(record: Record, args: Sequence[Any], returned: Any) -> list[Tensor]:
    """What the record's function has returned, as `call_library` promises it."""
    results = list(_leaves(returned))
    if record.op == "aten":
        results = _declared(args[0], results, args[3])
        layouts = [entry[2] for entry in args[3] if entry]
    else:
        layouts = [dense_strides(x.shape, range(x.ndim)) for x in results]
    taken = [x for x in _leaves(args) if isinstance(x, Tensor)]
    for x, strides, type in zip(results, layouts, record.types):
        taken.append(with_strides(x.to(type.dtype), strides, taken))  # Autocast may have changed the dtype.
    return taken[len(taken) - len(results) :]
