"""A definition on DTensors. Its ATen form is traced over them, so torch places results and adds collectives.

What that leaves of the work on the local shards is fused, as any traced graph is.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.autodiff.derivatives import Differentiable, Tensors
from fusionfe.autodiff.evaluation import Evaluation
from fusionfe.options import compiler_options
from fusionfe.records.op_form import Form, op_program
from fusionfe.records.program import Program, Record, Ref
from fusionfe.records.table import VIEWS

_SHAPES_KEPT = 256


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It takes a second to import.
    return module is not None and isinstance(x, module.DTensor)


def results_of(source: Program, form: Form, inputs: Sequence[Any]) -> list[Tensor]:
    """Those of `op_program`, as DTensors."""
    mesh = next(filter(is_dtensor, inputs)).device_mesh
    for position, (record, x) in enumerate(zip(source.inputs, inputs)):
        if isinstance(x, Tensor) and x.ndim and not is_dtensor(x):
            reason = f"Expected input {position} to be a DTensor, as others are; see distribute_tensor"
            raise source.error(record, reason)
    tensors = [_replicated(x, mesh) for x in inputs if isinstance(x, Tensor)]
    if not form.differentiable:
        tensors = [x.detach() for x in tensors]
    key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
    if torch_private.is_tracing():
        with torch_private.without_autocast():
            return _OnMesh(op_program(source, form), key, tensors[0].device, mesh)(tensors)
    function = _function(source, form, key, repr(key), tensors[0].device, mesh)  # 0.0 and -0.0 differ.
    return list(function(tensors, "forward"))


@functools.lru_cache(_SHAPES_KEPT)
def _function(
    source: Program, form: Form, inputs: Any, _: str, device: torch.device, mesh: Any
) -> "_Sharded":
    evaluation = _OnMesh(op_program(source, form), inputs, device, mesh)
    return _Sharded(evaluation, compiler_options(dict(form.options)))


def _replicated(x: Tensor, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    return x if is_dtensor(x) else DTensor.from_local(x, mesh)


class _OnMesh(Evaluation):
    """All of a program that writes to no input. What it makes from numbers is the same on each rank."""

    def __init__(self, program: Program, inputs: Sequence[Any], device: torch.device, mesh: Any) -> None:
        viewing: set[Ref] = set()
        for record in program.records:  # A view of a DTensor may be a redistributed copy.
            if record.op in VIEWS:
                viewing.update(record.results, record.args[:1])
            elif record.op == "copy_to" and record.args[0] in viewing:
                raise program.error(record, "on DTensors, copy_to needs a dest that is no view and has none")
        given = [record.results[0] for record in program.inputs if record.types[0].is_tensor]
        super().__init__(program, program.records, given, inputs, device)
        self._mesh = mesh

    def compute(self, record: Record) -> Sequence[Tensor]:
        results = super().compute(record)
        return [_replicated(x, self._mesh) for x in results] if record.types[0].is_tensor else results


class _Sharded(Differentiable):
    """Takes and gives DTensors. It is traced and run as a function of their local shards."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._on_shards: dict[Any, tuple[Differentiable, list[Any]]] = {}

    def _run(self, inputs: Tensors, kind: str = "backward") -> Tensors:
        layouts = tuple(map(_layout_of, inputs))
        if layouts not in self._on_shards:
            found: list[Any] = []  # The layouts of the results, once they are traced.

            def on_shards(shards: Tensors) -> Tensors:
                results = self._function(list(map(_assembled, shards, layouts)))
                found[:] = [None if y is None else _layout_of(y) for y in results]
                return [None if y is None else _shard_of(y) for y in results]

            self._on_shards[layouts] = Differentiable(on_shards, self._options), found
        function, found = self._on_shards[layouts]
        with torch.no_grad():
            results = function._run(list(map(_shard_of, inputs)), kind)
            return [None if y is None else _assembled(y, layout) for y, layout in zip(results, found)]


def _layout_of(x: Any) -> tuple[Any, ...]:
    return x.device_mesh, x.placements, x.shape, x.stride()


def _shard_of(x: Any) -> Tensor:
    shard = x.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # The result of a collective may be on its way.


def _assembled(shard: Tensor, layout: tuple[Any, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements, shape, stride = layout
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)
