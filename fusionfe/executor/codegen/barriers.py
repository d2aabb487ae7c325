"""Places a barrier wherever a thread could meet another's access to the same shared memory.

That is between a write and a read of an exchanged array, in either order, and between the uses of two arrays
that have bytes in common. A collective orders the accesses to its own scratch.
"""

from __future__ import annotations

from dataclasses import replace

from fusionfe.executor.codegen.kernel_ir import (
    Allocate,
    Array,
    Barrier,
    Body,
    Collective,
    For,
    If,
    Statement,
    actions,
    read_buffers,
    written_buffers,
)

_Uses = frozenset[tuple[Array, bool]]
"""Arrays in shared memory, each with whether it is written."""


def _uses(statement: Statement) -> _Uses:
    if isinstance(statement, For | If):
        return frozenset().union(*map(_uses, statement.body))
    uses = [*((b, False) for b in read_buffers(statement)), *((b, True) for b in written_buffers(statement))]
    return frozenset((b, writes) for b, writes in uses if isinstance(b, Array) and b.start is not None)


def _overlap(a: Array, b: Array) -> bool:
    assert a.start is not None and b.start is not None
    return a is not b and a.start < b.end and b.start < a.end


def _conflict(earlier: _Uses, later: _Uses) -> bool:
    return any(
        (a is b and a.exchanged and wrote != writes) or (_overlap(a, b) and (wrote or writes))
        for a, wrote in earlier
        for b, writes in later
    )


def _is_barrier(statement: Statement) -> bool:
    return statement == Barrier() or (isinstance(statement, Collective) and statement.has_barrier)


def _placed(body: Body, pending: _Uses) -> tuple[Body, _Uses]:
    """`pending` are the uses since the last barrier. Only bodies that all threads enter need barriers."""
    result: list[Statement] = []
    for statement in body:
        uses = _uses(statement)
        if _conflict(pending, uses):
            result.append(Barrier())
            pending = frozenset()
        if isinstance(statement, For | If) and _conflict(uses, uses):
            inner, left = _placed(statement.body, pending)
            if isinstance(statement, For):  # The end of one round meets the start of the next.
                inner, left = _placed(statement.body, pending | left)
            statement, uses = replace(statement, body=inner), left
        result.append(statement)
        pending = uses if _is_barrier(statement) else pending | uses
    return tuple(result), pending


def place_barriers(body: Body) -> Body:
    allocated = (statement.array for statement in actions(body) if isinstance(statement, Allocate))
    arrays = [array for array in allocated if array.start is not None]
    if not any(a.exchanged or any(_overlap(a, b) for b in arrays) for a in arrays):
        return body
    return _placed(body, frozenset())[0]
