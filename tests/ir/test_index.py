"""The index algebra against brute force, with literal sizes and with symbolic ones."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusionfe.ir.index import ZERO, Axis, Clamp, Div, Mod, at, clamp, flatten, open_conditions, unflatten
from fusionfe.ir.layout import Layout
from fusionfe.ir.sizes import Guards

repeatable = settings(max_examples=150, derandomize=True, deadline=None, database=None)

# Sizes and indices are Python text, which runs on the algebra's values and on ints alike.
literals = st.sampled_from(["1", "2", "3", "4", "6", "8", "12"])
symbolic = literals | st.sampled_from(["n", "n", "(2 * n)", "(n + 1)", "(n * n)", "(n // 2 + 1)"])


def indices(sizes):
    def grown(inner):
        return st.one_of(
            st.builds("({} {} {})".format, inner, st.sampled_from("+-"), inner | sizes),
            st.builds("({} {} {})".format, inner, st.sampled_from(["*", "* -", "//", "%"]), sizes),
            st.builds(
                "(({0} * {1} + {2}) {3} ({1} * {4}))".format,
                inner,
                sizes,
                inner,
                st.sampled_from(["//", "%"]),
                sizes,
            ),
            st.builds("clamp({0} - {1}, {2} - 2, {2} + {3} - 2)".format, inner, sizes, sizes, sizes),
            st.builds("({0} // {1} * {1} + {0} % {1})".format, inner, sizes),
            st.builds("({0} // {1} % {2} * {1} + {0} % {1})".format, inner, sizes, sizes),
        )

    return st.recursive(st.sampled_from("ij"), grown, max_leaves=5)


def size_at(size, n):
    return size if isinstance(size, int) else eval(repr(size), {"n": n})


def values(index, grid, n):
    """At all points of the grid at once."""
    total = torch.tensor(size_at(index.constant, n))
    for atom, c in index.terms.items():
        if isinstance(atom, Div | Mod):
            numerator, by = values(atom.of, grid, n), size_at(atom.by, n)
            assert (numerator >= 0).all(), "kernels divide unsigned"
            total = total + size_at(c, n) * (numerator // by if isinstance(atom, Div) else numerator % by)
        elif isinstance(atom, Clamp):
            inner = values(atom.of, grid, n).clamp(size_at(atom.low, n), size_at(atom.high, n))
            total = total + size_at(c, n) * inner
        else:
            total = total + size_at(c, n) * grid[atom]
    return total


@pytest.mark.parametrize("sizes", [literals, symbolic], ids=["literal", "symbolic"])
@repeatable
@given(data=st.data())
def test_simplified_indices_keep_their_values_and_bounds(sizes, data):
    extents = data.draw(st.tuples(sizes, sizes))
    outer, *inner = (data.draw(indices(sizes)) for _ in range(3))
    guards, present = Guards(), data.draw(st.integers(1, 6))
    scope = {"n": guards.symbol("n", present), "clamp": clamp}
    axes = {name: Axis(eval(extent, scope)) for name, extent in zip("ij", extents)}
    scope |= {name: at(axis) for name, axis in axes.items()}
    # What replaces an axis must stay within its extent.
    inner = [f"{text} % {extent}" for text, extent in zip(inner, extents)]
    index = eval(outer, scope).substitute(
        {axis: eval(text, scope) for axis, text in zip(axes.values(), inner)}
    )
    bounds, conditions = index.bounds, open_conditions([index])

    admitted = [n for n in range(1, 8) if all(eval(condition, {"n": n}) for condition in guards.conditions)]
    assert present in admitted
    for n in admitted:
        grid = torch.meshgrid(
            *(torch.arange(size_at(axis.extent, n)) for axis in axes.values()), indexing="ij"
        )
        i, j = (eval(text, {"n": n, "clamp": torch.clamp, "i": grid[0], "j": grid[1]}) for text in inner)
        want = eval(outer, {"n": n, "clamp": torch.clamp, "i": i, "j": j})
        assert (values(index, dict(zip(axes.values(), grid)), n) == want).all()
        assert size_at(bounds[0], n) <= want.min() and want.max() <= size_at(bounds[1], n)
        assert conditions is not None or (want < 0).all()
        assert conditions != () or (want >= 0).all()
        if n == present:
            assert index.evaluate({}) == want[0, 0]


@pytest.mark.parametrize("shape", ["3, 4, 5", "n, 4, 6", "2, n, 8 * n", "n, 1, n + 1, 3"])
def test_digits_cancel_against_their_number(shape):
    shape = eval(shape, {"n": Guards().symbol("n", 7)})
    flat, digits = at(Axis(math.prod(shape))), tuple(at(Axis(size)) for size in shape)
    assert flatten(unflatten(flat, shape), shape) == flat
    if len(shape) == 3:
        assert unflatten(flatten(digits, shape), shape) == digits


def test_telling_axes_apart_needs_no_guard():
    guards = Guards()
    a, b = Axis(guards.symbol("m", 4)), Axis(guards.symbol("n", 4))
    assert a not in [b] and at(a) != at(b) and at(a) - at(a) == ZERO
    assert not guards.conditions


def test_a_reshape_is_a_view_exactly_when_torch_makes_one():
    base = torch.empty(4, 6, 4)
    views = [base, base[:, :3], base[::2], base[..., ::2], base[:, :1], base[:1].expand(4, 6, 4)]
    for view, order in itertools.product(views, itertools.permutations(range(3))):
        x = view.permute(order)
        for a, b in itertools.product([1, 2, 3, 4, 8], [1, 2, 4, 6]):
            if x.numel() % (a * b) == 0:
                y = x.reshape(a, -1, b)
                layout = Layout(tuple(x.shape), x.stride()).reshaped(tuple(y.shape))
                assert (layout is not None) == (y.data_ptr() == x.data_ptr())
                assert layout is None or layout.matches(Layout(tuple(y.shape), y.stride()))
