"""Random schedules: the heuristics' own, their neighbours, and some drawn from the whole space."""

import contextlib
from dataclasses import replace

from fusionfe.executor.kernels import launches_of
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.heuristics import schedules
from fusionfe.executor.schedule.neighbours import neighbours
from fusionfe.executor.schedule.schedule import ALL, Grid, Infeasible, Schedule, Staging, Tiling


def _rows(nest):
    return [*(reduction.over for reduction in nest.reductions), *(frozenset(op.along) for op in nest.row_ops)]


def _dimensions(nest, rng):
    """Axes that the same reductions take, now and then cut in two or out of order."""
    alike = {}
    for axis in nest.order:
        key = tuple(axis in axes for axes in _rows(nest))
        alike[key] = [*alike.pop(key, ()), axis]
    dims = []
    for axes in alike.values():
        if rng.random() < 0.1:
            rng.shuffle(axes)
        cut = rng.randrange(len(axes)) if rng.random() < 0.5 else 0
        dims += [part for part in (axes[:cut], axes[cut:]) if part]
    if rng.random() < 0.25:
        rng.shuffle(dims)
    return dims or [[]]


def _anywhere(nest, rng):
    dims, pick = _dimensions(nest, rng), rng.choice
    reduced = [d for d, axes in enumerate(dims) if any(row.issuperset(axes) for row in _rows(nest))]
    swept = pick(reduced or range(len(dims)))
    tilings = []
    for d, axes in enumerate(dims):
        threads = pick([1, 2, 4, 8, 32, 32, 64] if d == len(dims) - 1 else [1, 1, 1, 2, 3, 4, 8])
        if rng.random() < (0.85 if d in reduced else 0.1):
            grid, blocks = pick([(Grid.SPLIT, 1)] * 4 + [(Grid.SPLIT, 2), (Grid.SPLIT, 3), (Grid.CLUSTER, 2)])
            tilings.append(Tiling(tuple(axes), grid, blocks, threads=threads))
        else:
            grid = Grid.STRIDED if d != swept and rng.random() < 0.25 else Grid.TILES
            tilings.append(Tiling(tuple(axes), grid, serial=pick([1, 1, 1, 2, 3]), threads=threads))
    staging = Staging(
        pick([0, 0, 1, 3]), pick([0, 1, 2, ALL]), pick([1, 1, 1, 2]), rng.random() < 0.3, rng.random() < 0.3
    )
    schedule = Schedule(tuple(tilings), swept, pick([1, 2, 4]), staging).tiled(-1, vector=pick([1, 2, 4, 8]))
    if nest.row_ops and rng.random() < 0.3:
        schedule = schedule.tiled(swept, grid=Grid.TILES, blocks=1, serial=schedule.batch)
    return schedule


def _nearby(proposed, rng):
    schedule = rng.choice(proposed)
    for _ in range(rng.randrange(4)):
        schedule = rng.choice(neighbours(schedule))
    return schedule


def random_schedule(nest, options, rng):
    """One that can run, or None for the best."""
    if rng.random() < 0.25:
        return None
    options, proposed = replace(options, force=None), []
    with contextlib.suppress(Infeasible):
        proposed.extend(schedules(nest, options))
    is_free = rng.random() < 0.5 and not nest.gemms
    for _ in range(12):
        schedule = _anywhere(nest, rng) if is_free else _nearby(proposed, rng)
        with contextlib.suppress(Infeasible):
            geometry = Geometry(nest, schedule, options)
            is_small = geometry.threads * schedule.blocks_per_sm <= 1024 and schedule.batch <= 16
            if is_small and not (geometry.cooperative and geometry.blocks > options.target.sms):
                launches_of(geometry)
                return schedule
    return None
