"""The kernel IR's passes and the verifiers, each alone on a small program written by hand."""

from dataclasses import replace

import pytest
import torch

from fusionfe.executor.codegen import kernel_ir as ir
from fusionfe.executor.codegen.barriers import place_barriers
from fusionfe.executor.codegen.builder import array_of, element
from fusionfe.executor.codegen.hoist import hoist
from fusionfe.executor.codegen.vectorise import vectorise
from fusionfe.executor.codegen.verify import verify
from fusionfe.executor.dispatch import runtime_for
from fusionfe.executor.kernels import load_best
from fusionfe.ir.expr import Clamped, Op, literal
from fusionfe.ir.index import Axis, Loaded, at
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Nest, Store
from fusionfe.ir.verify import Malformed, verify_nest
from fusionfe.options import CompilerOptions

F32 = torch.float32
THREAD, BLOCK, ITEM, LANE = Axis(32), Axis(1), Axis(8), Axis(4)
X, SCALE, OUT = (Buffer(F32, Layout.dense((1024,))) for _ in range(3))
PLACE = at(ITEM) * 128 + at(THREAD) * 4 + at(LANE)


def scaled_by(scale, offset=PLACE):
    x = element(X, offset)
    product = Op(F32, "mul", (x, scale))
    inner = (ir.Let(x), ir.Let(scale), ir.Let(product), Store(OUT, PLACE, product))
    return (ir.For(ITEM, ir.Loop.SERIAL, (ir.For(LANE, ir.Loop.LANES, inner),)),)


def kernel(body):
    return ir.Function("example", "", THREAD, BLOCK, body, False, 1024)


def kinds(body):
    return [type(statement) for statement in body]


def test_a_value_leaves_the_loops_that_it_does_not_vary_with():
    scale = element(SCALE, at(THREAD))
    body = hoist(scaled_by(scale))
    verify(kernel(body))
    assert body[0] == ir.Let(scale)
    assert kinds(body[1].body[0].body) == [ir.Let, ir.Let, Store]


def test_a_value_that_varies_by_lane_waits_in_registers():
    scale = element(SCALE, at(THREAD) * 4 + at(LANE))
    allocation, lanes, items = body = hoist(scaled_by(scale))
    verify(kernel(body))
    assert allocation.array.length == 4 and lanes.body[0] == ir.Let(scale)
    assert ir.Let(scale, element(allocation.array, at(LANE))) in items.body[0].body


@pytest.mark.parametrize(
    ("offset", "vectors"),
    [(PLACE, 1), (PLACE + 1, 0), (at(LANE) * 2 + 1, 1), (PLACE // 2, 1), (at(LANE) * 8, 0)],
)
def test_only_aligned_neighbours_become_a_vector(offset, vectors):
    (items,) = body = vectorise(scaled_by(literal(2, F32), offset))
    verify(kernel(body))
    assert sum(isinstance(getattr(s, "value", None), ir.Vector) for s in items.body) == vectors
    assert isinstance(items.body[-1], ir.StoreVector)


@pytest.mark.parametrize("exchanged", [True, False])
def test_barriers_stand_between_the_writes_and_reads_of_other_threads(exchanged):
    tile = array_of("tile", F32, 32, start=0, width=1, exchanged=exchanged)
    exchange = (Store(tile, at(THREAD), literal(1, F32)), ir.Let(element(tile, at(THREAD) * -1 + 31)))
    _, loop = place_barriers((ir.Allocate(tile), ir.For(ITEM, ir.Loop.SERIAL, exchange)))
    # The first barrier keeps a round's write behind the previous round's read.
    assert kinds(loop.body) == ([ir.Barrier, Store, ir.Barrier, ir.Let] if exchanged else [Store, ir.Let])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ((ir.Let(element(X, at(LANE))),), "not defined"),
        ((Store(OUT, at(THREAD), element(X, at(THREAD))),), "not evaluated"),
        ((ir.Let(element(array_of("a", F32, 1))),), "not allocated"),
        ((ir.Allocate(array_of("a", F32, 512, start=0)),), "outside shared memory"),
        ((ir.If(((at(THREAD) - 1,),), (ir.Barrier(),)),), "only some"),
    ],
)
def test_a_malformed_kernel_is_refused(body, problem):
    with pytest.raises(Malformed, match=problem):
        verify(kernel(body))


def test_a_malformed_nest_is_refused():
    store = Store(OUT, at(ITEM), element(X, at(ITEM)))
    verify_nest(Nest((ITEM,), (store,)))
    with pytest.raises(Malformed, match="several values"):
        verify_nest(Nest((ITEM, LANE), (replace(store, value=element(X, at(LANE))),)))
    with pytest.raises(Malformed, match="axis that its nest lacks"):
        verify_nest(Nest((LANE,), (store,)))


def test_a_store_has_loaded_indices_and_a_mask(backend, device):
    if backend == "reference":
        pytest.skip("it runs no nests")
    row, column, order = Axis(16), Axis(64), Buffer(torch.int64, Layout.dense((16,)))
    target = at(Loaded(Clamped(torch.int64, element(order, at(row)), 16, ()), 16))
    value = element(X, at(row) * 64 + at(column))
    nest = Nest((row, column), (Store(OUT, target * 64 + at(column), value, (at(column) - 10,)),))
    runtime = runtime_for(backend, torch.empty(0, device=device).device)
    ((launch, loaded),) = load_best([nest], runtime, CompilerOptions().resolved(runtime.target))[0].items()

    x, rows, out = (t.to(device) for t in (torch.randn(16, 64), torch.randperm(16), torch.zeros(16, 64)))
    tensors = {X: x, order: rows, OUT: out}
    loaded.bind(launch.blocks)(*(tensors.get(operand, runtime.index_flag()) for operand in launch.operands))
    assert torch.equal(out[rows][:, 10:], x[:, 10:]) and not out[:, :10].any()
