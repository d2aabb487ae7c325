"""Schedules written by hand, as functions of a nest, and the options that force them."""

from fusionfe.executor.schedule.heuristics import rows_of
from fusionfe.executor.schedule.heuristics.matrix import Matrix
from fusionfe.executor.schedule.schedule import Staging
from fusionfe.executor.schedule.space import length
from fusionfe.options import CompilerOptions


def _reducing(matrix, vector, along, across, batch=4, split=1, cluster=False, strided=False, **staging):
    schedule = matrix.reducing(vector, along, across, batch, Staging(**staging)).split(split, cluster)
    return matrix.strided(schedule) if strided or "depth" in staging else schedule


def rows(vector, along, across=1, **choices):
    return lambda nest: _reducing(rows_of(nest), vector, along, across, **choices)


def columns(vector, along, across, **choices):
    """Reduced axes that are faster than all kept ones count as kept."""

    def schedule(nest):
        matrix = rows_of(nest)
        order = [axis for axis in nest.order if axis not in matrix.samples]
        folded = order[max(map(order.index, matrix.kept)) + 1 :]
        swept = tuple(axis for axis in order if axis not in (*matrix.kept, *folded))
        kept = tuple(axis for axis in order if axis not in swept)
        matrix = Matrix(nest, kept, swept, True, matrix.samples, folded=length(folded))
        return _reducing(matrix, vector, along, across, **choices)

    return schedule


def elementwise(swept, vector, along, across=1, items=2, **staging):
    """`swept` slices the nest's axes, in memory order."""

    def schedule(nest):
        kept = tuple(axis for axis in nest.order if axis not in nest.order[swept])
        matrix = Matrix(nest, kept, nest.order[swept], columns=nest.order[-1] in kept)
        return matrix.pointwise(vector, along, across, items, batch=2, staging=Staging(**staging))

    return schedule


def forcing(schedule, **options):
    """For a program's first kernel only."""
    waiting = [schedule]
    return CompilerOptions(force=lambda nest, default: waiting.pop()(nest) if waiting else None, **options)
