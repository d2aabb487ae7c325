"""One entry and one lowering make an op. The verifier holds programs to the table."""

import contextlib
from unittest import mock

import pytest
import torch

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.compat.fusion_cache import FusionCache
from fusionfe.ir import nodes
from fusionfe.ir.layout import Layout
from fusionfe.ir.op_lowerings import OP_LOWERINGS, lowers
from fusionfe.ir.views import VIEW_LOWERINGS, lowers_view
from fusionfe.records import MalformedProgram, verify
from fusionfe.records.ops import Operators
from fusionfe.records.ops.reductions import reduction
from fusionfe.records.program import Dim, Program, Record, ref
from fusionfe.records.reduction_kinds import MAX
from fusionfe.records.table import LIBRARY, OPS, TAGGED, VIEWS, Tag, argument, op
from tests.dsl.test_programs import PROGRAMS, flatten, rebuilt


def add_diagonal():
    @op(
        Tag.VIEW,
        shape=lambda shapes, x, offset: (max(min(shapes.of(x)[0], shapes.of(x)[1] - offset), 0),),
        reference=lambda out, x, offset: x.diagonal(offset),
    )
    def diagonal(self, arg, offset=0):
        args = self._recorder.tensor(arg), offset
        return self._recorder.record("diagonal", args, arg.type.with_dims([Dim.made(-1)]))

    @lowers_view("diagonal")
    def _(x, shape, offset):
        return Layout(shape, (sum(x.strides),), x.offset + offset * x.strides[1])

    return diagonal


def add_spread():
    @reduction(MAX, lambda out, rows, keepdim: rows.amax(-1) - rows.amin(-1))
    def spread(self, arg, dims, keepdim=False):
        args, keepdim, type = self._reduction(arg, dims, keepdim)
        return self._recorder.record("spread", (*args, keepdim), type)

    @lowers("spread")
    def _(site, source, dims, keepdim):
        return nodes.apply("sub", *(nodes.reduced(kind, site.wide(source), dims) for kind in ("max", "min")))

    return spread


@pytest.fixture
def fd(monkeypatch):
    """A definition that uses a view and a reduction which exist only during the test."""
    with contextlib.ExitStack() as stack:
        for table in (OPS, *TAGGED.values(), OP_LOWERINGS, VIEW_LOWERINGS):
            stack.enter_context(mock.patch.dict(table))
        for method in (add_diagonal(), add_spread()):  # As if they were written in the class.
            monkeypatch.setattr(Operators, method.__name__, method, raising=False)
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.diagonal(x, 1))
            fd.add_output(x / fd.ops.spread(x, -1, keepdim=True) + fd.ops.sum(fd.ops.diagonal(x * x)))
        yield fd


def eager(x):
    return [x.diagonal(1), x / (x.amax(1, True) - x.amin(1, True)) + (x * x).diagonal().sum()]


def test_new_ops_run(fd, device):
    for shape in [(5, 40), (9, 7)]:
        x = torch.randn(shape, device=device)
        outputs = fd.validate([x], eager(x))
        assert (outputs[0].data_ptr(), outputs[0].stride()) == (x[0, 1:].data_ptr(), (shape[1] + 1,))


def test_a_write_through_a_new_view_reaches_the_input(fd, device):
    with FusionDefinition() as writing:
        x = writing.define_tensor([-1, -1])
        writing.ops.copy_to(writing.ops.diagonal(x), writing.ops.spread(x, [0]))
    x = torch.randn(6, 6, device=device)
    expected, version = x.diagonal_scatter(x.amax(0) - x.amin(0)), x._version
    writing.execute([x])
    assert torch.equal(x, expected) and x._version > version


def test_new_ops_print_verify_and_serialize(fd, tmp_path):
    assert "fd.ops.diagonal(tv0, offset=1)" in repr(fd)
    assert "fd.ops.spread(tv0, [1], keepdim=True)" in repr(fd)
    assert rebuilt(fd).program == fd.program
    assert argument(fd.program.records[1], "offset") == 1
    verify(fd.program)

    saving, loading = FusionCache(), FusionCache()
    number = saving.enter(fd.fusion)
    saving.serialize(tmp_path / "saved.json")
    loading.deserialize(tmp_path / "saved.json")
    assert loading.fusion(number).program == fd.program


def test_new_ops_have_gradients(fd):
    x = torch.randn(4, 6, requires_grad=True)
    grads = [torch.randn(4), torch.randn(4, 6)]
    got, want = (
        torch.autograd.grad(function(x), x, grads) for function in (fusionfe.differentiable(fd), eager)
    )
    torch.testing.assert_close(got, want)


def test_each_entry_is_whole():
    structural = {*TAGGED[Tag.BOUNDARY], "copy_to", "shape", "size"}
    assert {name for name, entry in OPS.items() if not (entry.shape and entry.reference)} == structural
    assert VIEW_LOWERINGS.keys() == VIEWS.keys() - {"bitcast"}  # It changes more than the layout.
    assert OP_LOWERINGS.keys() - LIBRARY == OPS.keys() - {*structural, *VIEWS, *LIBRARY}


@pytest.mark.parametrize("program", PROGRAMS)
def test_what_the_dsl_records_is_well_formed(program):
    with FusionDefinition() as fd:
        for result in flatten(results for results, _ in program(fd)):
            fd.add_output(result)
    verify(fd.program)


def total():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([2, -1]), [1]))
    return list(fd.program.records)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"op": "median"}, "not in the table"),
        ({"args": (ref(0), (1,))}, "must have the args arg, dims, keepdim, dtype"),
        ({"args": (ref(1), (1,), False, DataType.Null)}, "no earlier record"),
        ({"args": (ref(0), (2,), False, DataType.Null)}, "refused by its op.*out of boundary"),
        ({"args": (ref(0), (-1,), False, DataType.Null)}, "normal form"),
        ({"args": (ref(0), (1,), True, DataType.Null)}, "must have the types"),
        ({"results": (ref(2),)}, "must have the results"),
    ],
)
def test_a_malformed_record_is_named(change, problem):
    records = total()
    verify(Program(records))
    records[1] = Record(**{name: getattr(records[1], name) for name in Record.__slots__} | change)
    with pytest.raises(MalformedProgram, match=f"record 1, .*{problem}"):
        verify(Program(records))
