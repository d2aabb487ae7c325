"""The ops that are not element-wise: each program against eager, and against its own repr."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusionfe import DataType, FusionDefinition
from tests.samples import assert_same

aten = torch.ops.aten


def views(fd):
    ops, x = fd.ops, fd.define_tensor([-1, 1, -1])
    m, _, n = x.shape()
    yield ops.permute(x, [-1, 0, 1]), lambda x: x.permute(2, 0, 1)
    yield ops.squeeze(x, [1]), lambda x: x[:, 0]
    yield ops.squeeze(ops.expand(x, [-1, 3, n]), [1], squeeze_expanded=True), lambda x: x[:, 0]
    yield ops.expand(x, [2, m, 3, -1]), lambda x: x.expand(2, -1, 3, -1)
    yield ops.broadcast_in_dim(x, [m, 2, 5, n], [0, 1, 3]), lambda x: x[:, :, None].expand(-1, 2, 5, -1)
    yield ops.reshape(x, [n / 2, -1]), lambda x: x.reshape(3, 8)
    yield ops.slice(x, [1, 0, 2], [m - 1, 1, 99]), lambda x: x[1:-1, :, 2:]
    yield ops.slice(x, [9, 0, 0], [12, 1, n]), lambda x: x[9:]
    yield ops.strided_slice(x, [-3, 0, 1], [m, 1, -1], [2, 1, 3]), lambda x: x[-3::2, :, 1:-1:3]
    yield ops.select(x, m - 2, 0), lambda x: x[-2]
    yield ops.stride_order(x, [0, 2, 1]), lambda x: x
    yield ops.clone(ops.set(x)), lambda x: x
    yield ops.reshape(ops.slice(x, [0, 0, 0], [1, 1, n]), [-1, 1, 6]) + x, lambda x: x[:1] + x


def movement(fd):
    ops, x = fd.ops, fd.define_tensor([-1, -1])
    yield ops.flip(x, [0, -1]), lambda x: x.flip(0, 1)
    yield ops.triu(x, -1), lambda x: x.triu(-1)
    yield ops.pad(x, [x.size(0), -1, 1, 0]), lambda x: F.pad(x, [4, -1, 1, 0])
    yield ops.pad(x, [-8, 5], 1.5), lambda x: torch.full((4, 3), 1.5)
    yield ops.cat([x, -x, x], -1), lambda x: torch.cat([x, -x, x], 1)
    halves = [ops.pad(x, [0, 0, 0, 4]), ops.pad(-x, [0, 0, 4, 0])]
    yield ops.cat(halves, 0, manual_padding=True), lambda x: torch.cat([x, -x])


def gathers(fd):
    ops, x = fd.ops, fd.define_tensor([-1, -1])
    index = fd.define_tensor([-1, -1], dtype=DataType.Int)
    row = ops.slice(index, [0, 0], [1, 5])
    yield ops.gather(x, index, 1), lambda x, i: x.gather(1, i)
    yield ops.take_along_axis(x, row, -1), lambda x, i: x.take_along_dim(i[:1], 1)
    yield ops.take_along_axis(x, row * 1.0, 1), lambda x, i: x.take_along_dim(i[:1], 1)
    yield ops.index_select(x, ops.select(index, 1, 0), 0), lambda x, i: x[i[1]]
    yield ops.index_select(x, ops.max(index), 1), lambda x, i: x[:, i.max(), None]
    yield ops.embedding_fwd(index, x), lambda x, i: x[i]
    yield ops.embedding_fwd(index, x, None, 2.0), lambda x, i: F.embedding(i, x.clone(), max_norm=2.0)
    yield ops.scatter(x, index, 2, 1), lambda x, i: x.scatter(1, i, 2)
    first = ops.slice(index, [0, 0], [3, 1])
    yield ops.scatter(x, first, -x, 1), lambda x, i: x.scatter(1, i[:, :1], -x)
    rows = ops.slice(x, [0, 0], [3, 6])
    yield (
        ops.index_put_accumulate(x, ops.squeeze(first, [1]), rows),
        lambda x, i: x.index_add(0, i[:, 0], x[:3]),
    )


def reductions(fd):
    ops, x = fd.ops, fd.define_tensor([-1, -1, -1])
    whole = ops.cast(x * 2, DataType.Int32)
    yield ops.sum(x), lambda x: x.sum()
    yield ops.sum(ops.sum(x), 0), lambda x: x.sum()
    yield ops.sum(x * 2, [0], True, DataType.Int32), lambda x: (x * 2).int().sum(0, True, dtype=torch.int32)
    yield ops.prod(whole, dim=-1), lambda x: (x * 2).int().prod(-1)
    yield ops.min(x, [2, 0], keepdim=True), lambda x: x.amin((0, 2), keepdim=True)
    yield ops.max(x > 1, 1), lambda x: (x > 1).any(1)
    yield ops.max(ops.slice(x, [0, 0, 0], [0, 9, 9]), 0), lambda x: torch.full((4, 5), -torch.inf)
    yield ops.argmax(whole, [0, 2]), lambda x: (x * 2).int().transpose(0, 1).flatten(1).argmax(1)
    yield ops.argmin(ops.sqrt(x), [1], True), lambda x: x.sqrt().argmin(1, True)
    yield ops.var(whole, [1]), lambda x: (x * 2).int().double().var(1)
    yield ops.var(x, [0], 5), lambda x: torch.full((4, 5), torch.inf)
    z = ops.complex(x, x * x)
    yield (
        ops.var_mean(z, [2], 0, True),
        lambda x: torch.var_mean(x + 1j * x * x, 2, correction=0, keepdim=True),
    )
    yield ops.welford(x, [1]), lambda x: (x.mean(1), x.var(1) * 3, torch.full((3, 5), 4))


def factories(fd):
    ops, value = fd.ops, fd.define_scalar(DataType.Double)
    m, n = fd.define_vector(2)
    yield ops.full([m, n, 1], value, DataType.Half), lambda v, s: torch.full((*s, 1), v).half()
    yield ops.full([2], value, DataType.Int8), lambda v, s: torch.full((2,), int(v), dtype=torch.int8)
    yield (
        ops.full([], complex(-0.0, float("inf")), DataType.ComplexFloat),
        lambda v, s: torch.tensor(complex(0, torch.inf)),
    )
    yield (
        ops.full([], fd.define_scalar(0.1, DataType.Half), DataType.Double),
        lambda v, s: torch.tensor(0.1).half().double(),
    )
    yield ops.iota(m * n), lambda v, s: torch.arange(6)
    yield ops.iota(n, 7, -m, DataType.Int32), lambda v, s: torch.tensor([7, 5, 3], dtype=torch.int32)
    yield ops.iota(4, value, 0.5, DataType.Float), lambda v, s: v + torch.arange(4) / 2


def scans_and_sorts(fd):
    ops, x = fd.ops, fd.define_tensor([-1, -1])
    yield ops.cumsum(x, 0), lambda x: x.cumsum(0)
    yield ops.cumsum(ops.cast(x > 0, DataType.Int32), 1, 5), lambda x: (x > 0).cumsum(1).int() + 5
    yield ops.cumprod(x, -1), lambda x: x.cumprod(1)
    yield ops.cummax(x, 1, 0.5), lambda x: x.cummax(1).values.clamp(min=0.5)
    yield ops.cummin(x, 0), lambda x: x.cummin(0).values
    yield ops.argsort(x, 1, True, True), lambda x: x.argsort(1, descending=True)
    yield ops.topk(x, x.size(0) - 1, sorted=True), lambda x: tuple(x.topk(3))


def products(fd):
    ops, x, w = fd.ops, fd.define_tensor([-1, -1, -1]), fd.define_tensor([-1, -1])
    vector, matrix = ops.select(w, 0, 0), ops.select(x, 0, 0)
    ends = ops.iota(3, 1, 2, DataType.Int32) - ops.iota(3, dtype=DataType.Int32) / 2
    groups = [slice(0, 1), slice(1, 3), slice(3, 4)]
    yield ops.matmul(x, ops.permute(w, [1, 0])), lambda x, w: x @ w.T
    yield (ops.matmul(x, vector), ops.matmul(vector, vector)), lambda x, w: (x @ w[0], w[0] @ w[0])
    yield ops.linear(x, w, ops.sum(w, 1)), lambda x, w: F.linear(x, w, w.sum(1))
    turned = ops.permute(x, [0, 2, 1])
    yield (
        ops.grouped_mm(matrix, turned, ends),
        lambda x, w: torch.cat([x[0, g] @ y.T for g, y in zip(groups, x)]),
    )
    columns = ops.permute(matrix, [1, 0])
    yield (
        ops.grouped_mm(x, columns, ends),
        lambda x, w: torch.cat([y @ x[0, g].T for g, y in zip(groups, x)], 1),
    )
    yield (
        ops.grouped_mm(columns, matrix, ends),
        lambda x, w: torch.stack([x[0, g].T @ x[0, g] for g in groups]),
    )


def attention(fd):
    ops, (q, k, v) = fd.ops, [fd.define_tensor([-1] * 4) for _ in range(3)]
    sdpa = F.scaled_dot_product_attention

    def gradients(*qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        out = sdpa(*qkv, is_causal=True, scale=0.3)
        return out, *torch.autograd.grad(out, qkv, qkv[2])

    out, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, is_causal=True, scale=0.3)
    yield (out, *ops.sdpfa_bwd(v, q, k, v, out, logsumexp, None, True, seed, offset, 0.3)), gradients
    yield (
        ops.sdpfa_fwd(q, k, v, q, k > -1)[0],
        lambda q, k, v: sdpa(q, k, v, q.masked_fill(k <= -1, -torch.inf)),
    )


def opaque_calls(fd):
    ops, x = fd.ops, fd.define_tensor([-1, -1])
    m, n = x.shape()
    matrix = (torch.float32, [m, n], [1, m])
    yield ops.aten(aten.add.Tensor, [x, x], {"alpha": 0.5}, [matrix])[0] + 1, lambda x: x * 1.5 + 1
    yield ops.aten(aten.roll.default, [x, [n - 1], [1]], {}, [matrix])[0], lambda x: x.roll(5, 1)
    yield (
        ops.aten(aten.sort.default, [x, 0, True], {}, [None, (torch.int64, [m, n], [n, 1])])[1],
        lambda x: x.argsort(0, descending=True),
    )
    options = {"dtype": torch.float64, "layout": torch.strided, "memory_format": torch.contiguous_format}
    yield (
        ops.aten(aten._to_copy.default, [x], options, [(torch.float64, [m, n], [n, 1])])[0],
        lambda x: x.double(),
    )


def randn(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


PROGRAMS = {
    views: lambda: [torch.randn(6, 1, 8).permute(2, 1, 0)[::2]],
    movement: randn((4, 6)),
    gathers: lambda: [torch.randn(4, 6), torch.randint(4, (3, 5))],
    reductions: randn((3, 4, 5)),
    factories: lambda: [-2.75, [2, 3]],
    scans_and_sorts: randn((4, 6)),
    products: randn((3, 4, 5), (2, 5)),
    attention: randn(*[(2, 3, 8, 8)] * 3),
    opaque_calls: randn((4, 6)),
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def flatten(results):
    return [x for result in results for x in (result if isinstance(result, tuple) else [result])]


def record(program):
    with FusionDefinition() as fd:
        results, oracles = zip(*program(fd))
        for result in flatten(results):
            fd.add_output(result)
    return fd, flatten(results), oracles


@each_program
def test_against_eager(device, program):
    fd, handles, oracles = record(program)
    inputs = PROGRAMS[program]()
    expected = flatten(oracle(*inputs) for oracle in oracles)
    outputs = fd.execute([x.to(device) if torch.is_tensor(x) else x for x in inputs], device=device)
    for handle, got, want in zip(handles, outputs, expected, strict=True):
        assert_same(got, want.detach(), f"{handle} from {fd.program.producer(handle.operand).line}")
        assert all(size in (-1, found) for size, found in zip(handle.type.sizes, got.shape, strict=True))


def rebuilt(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as copy:
        scope["nvfuser_fusion"](copy)
    return copy


@each_program
def test_repr_rebuilds_the_program(program):
    fd = record(program)[0]
    assert rebuilt(fd).program == fd.program


def test_repr_of_inputs_updates_and_awkward_constants():
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 1, -1], [None, True, False], DataType.Half, stride_order=[0, 1, 2])
        host = fd.define_tensor([], dtype=DataType.Index, is_cpu=True)
        state = fd.define_tensor([-1])
        for constant in (float("nan"), -float("inf"), -0.0, 0.1 + 0.2, -(2**63), True):
            x = fd.ops.clamp(x * constant, max=constant)
        noise = fd.ops.rand_like(x) + fd.ops.normal(0, 1, [], rng_seed=3, rng_offset=4, dtype=DataType.Double)
        fd.ops.copy_to(x, noise)
        fd.ops.aten(aten.gelu.default, [x], {"approximate": "'\n)"}, [None])
        fd.add_output(fd.ops.segment_set(host * fd.define_scalar(2**64 - 1, DataType.UInt64)), state)
    assert rebuilt(fd).program == fd.program


def test_repr_reads_as_written():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 4], True)
        fd.add_output(fd.ops.sum(x * fd.define_scalar() + 1.5, [-1], keepdim=True))
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, 4], contiguity=[True, True], "
        "dtype=DataType.Float, is_cpu=False)",
        "    s0 = fd.define_scalar(None, dtype=DataType.Double)",
        "    tv1 = fd.ops.mul(tv0, s0)",
        "    tv2 = fd.ops.add(tv1, 1.5)",
        "    tv3 = fd.ops.sum(tv2, dims=[1], keepdim=True)",
        "    fd.add_output(tv3)",
    ]


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int8, torch.uint64, torch.bfloat16, torch.float8_e5m2, torch.complex128],
    ids=str,
)
def test_movement_keeps_any_dtype(device, dtype):
    def moved(x):
        return F.pad(x, [1, 2]), torch.cat([x, x]), x.flip(1), x.triu(), x[torch.arange(2)], x.T.flatten()

    x = torch.randint(4, (4, 6))
    with FusionDefinition() as fd:
        ops, t = fd.ops, fd.define_tensor([-1, -1], dtype=dtype)
        gathered, flat = ops.index_select(t, ops.iota(2), 0), ops.reshape(ops.permute(t, [1, 0]), [-1])
        for result in (ops.pad(t, [1, 2]), ops.cat([t, t]), ops.flip(t, [1]), ops.triu(t), gathered, flat):
            fd.add_output(result)
    for got, want in zip(fd.execute([x.to(dtype).to(device)]), moved(x)):
        assert_same(got, want.to(dtype))


def test_attention_gradients_use_the_dropout_mask_of_the_forward_pass(device):
    with FusionDefinition() as fd:
        q, v = fd.define_tensor([-1] * 4), fd.define_tensor([-1] * 4)
        out, logsumexp, *state = fd.ops.sdpfa_fwd(q, q, v, dropout_p=0.5)
        fd.add_output(out)
        fd.add_output(fd.ops.sdpfa_bwd(v, q, q, v, out, logsumexp, 0.5, None, *state, None)[2])
    weights, grad = fd.execute(
        [torch.randn(1, 1, 16, 16, device=device), torch.eye(16, device=device)[None, None]]
    )
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_same(grad, weights.mT)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("width", [8, 256])
def test_16_bit_attention_draws_the_dropout_mask_of_torchs_flash_kernel(width):
    if torch.cuda.get_device_capability() not in ((8, 0), (9, 0), (10, 0)):
        pytest.skip("torch's flash kernel does not take every width on this card")
    with FusionDefinition() as fd:
        grad, *qkv = (fd.define_tensor([-1] * 4, dtype=DataType.BFloat16) for _ in range(4))
        out, logsumexp, *state = fd.ops.sdpfa_fwd(*qkv, dropout_p=0.25, is_causal=True)
        for result in (out, *fd.ops.sdpfa_bwd(grad, *qkv, out, logsumexp, 0.25, True, *state, None)):
            fd.add_output(result)
    grad, *qkv = (torch.randn(2, 3, 16, width, device="cuda").bfloat16().requires_grad_() for _ in range(4))
    torch.manual_seed(1)
    outputs = fd.execute([grad, *qkv], "cuda")
    torch.manual_seed(1)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = F.scaled_dot_product_attention(*qkv, dropout_p=0.25, is_causal=True)
    for got, want in zip(outputs, [out.detach(), *torch.autograd.grad(out, qkv, grad.detach())], strict=True):
        assert_same(got, want)
