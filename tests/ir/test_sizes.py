"""Symbolic sizes against plain ints, at every value of the symbols that the guards let through."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusionfe.ir.sizes import Guards, assume_less, ceil_div, exact_quotient, same, split_multiple, value_of

OPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div, min, max]
OPS += [lambda a, b: int(a == b), lambda a, b: int(a >= b), lambda a, b: abs(a), lambda a, b: int(a)]

trees = st.recursive(
    st.sampled_from("mn") | st.integers(-4, 8), lambda t: st.tuples(st.sampled_from(OPS), t, t), max_leaves=8
)
repeatable = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def compute(tree, symbols):
    if isinstance(tree, tuple):
        return tree[0](compute(tree[1], symbols), compute(tree[2], symbols))
    return symbols.get(tree, tree)


def admitted(guards):
    conditions = compile(" and ".join(guards.conditions) or "True", "guards", "eval")
    points = ({"m": m, "n": n} for m, n in itertools.product(range(1, 9), repeat=2))
    return [point for point in points if eval(conditions, {}, point)]


@repeatable
@given(trees, trees, st.integers(1, 8), st.integers(1, 8))
def test_results_hold_wherever_the_guards_do(first, second, m, n):
    guards = Guards()
    symbols = {"m": guards.symbol("m", m), "n": guards.symbol("n", n)}
    try:
        a, b = compute(first, symbols), compute(second, symbols)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            compute((max, first, second), {"m": m, "n": n})
        return
    assert value_of(a) == compute(first, {"m": m, "n": n})
    is_less = assume_less(a, b)
    points = admitted(guards)
    assert {"m": m, "n": n} in points
    for point in points:
        x, y = compute(first, point), compute(second, point)
        assert eval(repr(a), {}, point) == x
        assert x < y or not is_less
        assert x == y or not same(a, b)
        if not same(b, 0):
            whole, rest = (eval(repr(part), {}, point) for part in split_multiple(a, b))
            assert whole * y + rest == x
            assert rest == 0 or exact_quotient(a, b) is None


def test_arithmetic_that_cancels_needs_no_guard():
    guards = Guards()
    m, n = guards.symbol("m", 5), guards.symbol("n", 5)
    assert (m * n * 8) // 4 == 2 * n * m
    assert (m * 8 + 3) % 4 == 3
    assert m + 1 > m
    assert len({m, n, m + 0}) == 2
    assert not assume_less(m, n)
    assert not guards.conditions
