"""A plan: the free choices in laying a nest over a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """The nest's axes are flattened into two: the kept ones, whose points are groups, and the swept ones.

    A thread stays with one group, or one pack of neighbouring groups, and loops over its items of the sweep.
    Between sweeps the first items wait in registers, the next in shared memory, and the rest are read again.
    Counts are wishes: `Geometry` trims them to what there is and to what fits.
    """

    columns: bool  # Vectors run along the kept axes. Otherwise they run along the swept ones, in rows.
    vector: int  # elements in a pack
    along: int  # threads of a block that share a group
    across: int = 1  # threads side by side, on different groups
    split: int = 1  # blocks that share a group of a reduction
    cluster: bool = False  # Those blocks meet as a cluster. Otherwise they meet through global memory.
    in_registers: int = 0
    in_shared: int = 0
    batch: int = 4  # items whose loads are issued together
    rounds: int = 1  # batches a thread, without a reduction
    stages: int = 0  # If set, blocks stay resident and stride over the groups, with so many in flight.
    blocks_per_sm: int = 1  # that registers and shared memory must leave room for
    early: bool = False  # Also load at once what only a later sweep needs.
    store_hint: str = "CACHED"  # See `Hint` in types.cuh.


class Infeasible(Exception):
    """This plan cannot run this nest on this device."""
