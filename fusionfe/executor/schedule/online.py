"""Turns `max(x)` and `sum(exp(x - max(x)))` into one reduction, which saves a sweep."""

from fusionfe.ir.expr import Expr, Field, Op, Ordered, Reduced
from fusionfe.ir.nest import Nest


def _maximum_of(total: Reduced) -> Reduced | None:
    match total:
        case Reduced(
            kind="sum",
            inputs=(
                Op(
                    name="exp", inputs=(Op(name="sub", inputs=(x, Field(state=Reduced(kind="max") as most))),)
                ),
            ),
        ) if most.inputs == (x,) and most.over == total.over:
            # It rounds otherwise, and whether the two share a kernel may depend on the batch.
            return None if isinstance(total, Ordered) else most
    return None


def with_online_softmax(nest: Nest) -> Nest:
    while total := next(filter(_maximum_of, nest.reductions), None):
        nest = _joined(nest, total)
    return nest


def _joined(nest: Nest, total: Reduced) -> Nest:
    most = _maximum_of(total)
    assert most is not None
    state = Reduced(most.dtype, "softmax", most.inputs, most.over)
    maximum = Field(state.dtype, state, "maximum")
    # Operands are replaced first, so the sum arrives with the new maximum inside.
    term = Op(state.dtype, "exp", (Op(state.dtype, "sub", (*state.inputs, maximum)),))
    new: dict[Expr, Expr] = {
        Field(state.dtype, most, "value"): maximum,
        Field(state.dtype, Reduced(state.dtype, "sum", (term,), state.over), "value"): Field(
            state.dtype, state, "total()"
        ),
    }
    return nest.rewritten(nest.axes, {}, lambda e: new.get(e, e))
