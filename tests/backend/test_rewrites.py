"""The graph rewrites keep eager's results, and do what they are for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fusionfe.backend.passes import rewrites


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def run_and_differentiate(fn, *args):
    """The result and the gradients, and the dtype and shape of what was saved besides the arguments."""
    saved = []

    def remember(t):
        saved.extend([(t.dtype, tuple(t.shape))] if all(t.data_ptr() != a.data_ptr() for a in args) else [])
        return t

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda t: t):
        out = fn(*args)
    seed = torch.arange(out.numel(), device=out.device).cos().reshape(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], seed)], saved


def compare(compiled, fn, *args, tol=1e-4):
    got, saved = run_and_differentiate(compiled(fn), *args)
    want, _ = run_and_differentiate(fn, *args)
    torch.testing.assert_close(got, want, rtol=tol, atol=tol, equal_nan=True)
    assert got[0].stride() == want[0].stride()
    return saved


def library_calls(graphs, name):
    records = [r for graph in graphs for fd in graph.definitions for r in fd.program.records]
    return [r for r in records if r.op == "aten" and name in str(r.args[0])]


@pytest.mark.parametrize(
    "settings", [(3, 2, 1), (2,), (3, 1, 1, 2), ((2, 3), (3, 2), (1, 0), 1, True)], ids=str
)
def test_max_pool_saves_a_byte_a_window(device, compiled, left_to_aten, settings):
    x = torch.randint(-2, 3, (2, 3, 9, 10), device=device).float()  # with many ties
    x[0, 1, 3, 4] = torch.nan
    if device == "cpu":  # For a window of -inf, eager's channels-last CUDA kernel points outside the window.
        x[0, 0] = -torch.inf
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    ((dtype, _),) = compare(compiled, lambda t: F.max_pool2d(t * 2, *settings), x)
    assert dtype == torch.int8


@pytest.mark.parametrize("dynamic", [False, True])
def test_relu_saves_a_byte_unless_its_result_is_kept(device, compiled, left_to_aten, dynamic):
    left_to_aten.add("mm")
    x, weight = leaf(2, 9, 4, device=device), leaf(4, 12, device=device)
    x.detach()[0, 0], x.detach()[1, 1, 1] = 0, torch.nan
    run = functools.partial(compiled, dynamic=dynamic)
    saved = compare(run, lambda x, w: ((x @ w).relu_() * 2) @ w.T, x, weight)
    assert sorted(dtype.itemsize for dtype, _ in saved) == [1, 4]
    saved = compare(run, lambda x, w: (x @ w).relu() @ w.T, x, weight)
    assert [dtype for dtype, _ in saved] == [torch.float32]
    saved = compare(run, lambda x, w: F.max_pool2d((x @ w).relu(), 2), x, weight)
    assert [dtype.itemsize for dtype, _ in saved] == [1, 1]


NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True).relu_(),
    "group": lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
    "layer": lambda x, w, b: F.gelu(F.layer_norm(x, [6], w, b)),
}


@pytest.mark.parametrize("name", NORMS)
def test_activation_after_a_norm_saves_only_statistics(device, compiled, left_to_aten, name):
    x = leaf(4, 6, 5, 6, device=device)
    saved = compare(compiled, NORMS[name], x, leaf(6, device=device), leaf(6, device=device))
    assert len(saved) == 2 and x.shape not in [shape for _, shape in saved]


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"label_smoothing": 0.1}], ids=str)
def test_cross_entropy(device, compiled, graphs, left_to_aten, options):
    logits, target = leaf(6, 50, device=device, dtype=torch.bfloat16), torch.arange(6, device=device)
    saved = compare(
        compiled,
        lambda x, t: F.cross_entropy(x.float(), t, ignore_index=2, **options),
        logits,
        target,
        tol=1e-2,
    )
    assert logits.shape not in [shape for _, shape in saved]
    row_sums = [r for r in graphs[1].definitions[0].program.records if r.op == "sum" and r.types[0].sizes]
    assert len(row_sums) == ("label_smoothing" in options)


@pytest.mark.parametrize("has_bias", [False, True])
def test_unaligned_product_is_padded(device, compiled, graphs, left_to_aten, has_bias):
    left_to_aten.update(["mm", "addmm"])
    shapes = [(256, 264), (259, 264), (259,)][: 2 + has_bias]
    args = [(torch.randn(shape, device=device) / 4).bfloat16().requires_grad_() for shape in shapes]
    compare(compiled, lambda *tensors: F.linear(*tensors), *args, tol=3e-2)
    products = library_calls(graphs, "mm")
    assert [product.types[0].sizes[-1] % 8 for product in products] == [0, 0, 0]
    assert [graph.fused["aten.constant_pad_nd"] for graph in graphs] == [1 + has_bias, 1]


def test_product_of_few_dynamic_rows_is_not_padded(device, compiled, graphs):
    x, w = (torch.randn(rows, 256, device=device, dtype=torch.bfloat16) for rows in (3, 257))
    torch._dynamo.mark_dynamic(x, 0)
    torch.testing.assert_close(compiled(lambda x, w: F.linear(x, w))(x, w), F.linear(x, w))
    assert not graphs[0].fused


@pytest.mark.parametrize(
    ("options", "backward"),
    [
        ({"scale_factor": (2, 3)}, None),
        ({"size": (7, 10)}, "upsample_nearest2d_backward"),
        ({"size": (7, 3), "mode": "bilinear", "align_corners": True}, "upsample_bilinear2d_backward"),
        ({"scale_factor": 0.7, "mode": "bilinear"}, "upsample_bilinear2d_backward"),
    ],
    ids=str,
)
def test_resize_has_no_scatter_in_its_backward(device, compiled, left_to_aten, options, backward):
    left_to_aten.add(backward)
    compare(compiled, lambda x: F.interpolate(x * 2, **options), leaf(2, 3, 4, 5, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_resize_by_whole_factors_gathers_nothing(device, compiled, graphs, left_to_aten, layout, dynamic):
    x = leaf(2, 3, 4, 5, device=device).contiguous(memory_format=layout)
    compare(functools.partial(compiled, dynamic=dynamic), lambda t: F.interpolate(t, scale_factor=2.0), x)
    assert not [op for graph in graphs for op in graph.fused if "index" in op]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_conversions_are_fused(device, compiled, left_to_aten, dtype):
    def fn(x):
        scale = x.abs().amax(1, keepdim=True) / 256
        narrow = (x / scale).to(dtype)
        return narrow, narrow.t().contiguous(), narrow[1:].float() * scale[1:]

    x = torch.randint(-64, 65, (6, 40), device=device).float()
    x[:, 0] = 64
    for got, want in zip(compiled(fn)(x), fn(x), strict=True):
        assert got.dtype == want.dtype and torch.equal(got.float(), want.float())


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_a_dynamic_batch(device, compiled, mode):
    x = leaf(2, 3, 4, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    compare(compiled, lambda t: F.interpolate(t, size=7, mode=mode), x)


def _fill_cache(cache, rows, new):
    cache[:, rows] = new * 2
    return cache.sum(1)


def _read_old_cache(cache, rows, new):
    updated = cache.index_copy(1, rows, new)
    total = updated + cache.t().t()
    cache.copy_(updated)
    return total


def _return_copy_of_cache(cache, rows, new):
    updated = cache.index_copy(1, rows, new)
    cache.copy_(updated)
    return updated


@pytest.mark.parametrize("fn", [_fill_cache, _read_old_cache, _return_copy_of_cache])
def test_a_scatter_into_an_input_is_fused(device, compiled, check, graphs, fn):
    def make():
        rows = torch.tensor([4, 1], device=device)
        return torch.randn(3, 6, device=device), rows, torch.randn(3, 2, device=device)

    (result,), (cache, *_) = check(compiled(fn), fn, make)
    assert result.data_ptr() != cache.data_ptr()
    assert not graphs[0].left_to_aten


def test_convolution_bias_is_fused(device, compiled, graphs, left_to_aten):
    left_to_aten.update(["convolution", "convolution_backward"])
    args = leaf(2, 3, 6, 6, device=device), leaf(4, 3, 3, 3, device=device), leaf(4, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(compiled, lambda *tensors: F.conv2d(*tensors).tanh(), *args)
    assert "aten.add" in graphs[0].fused and "aten.sum" in graphs[1].fused


def test_autocast_saves_one_copy_of_a_shared_input(device, compiled, graphs, left_to_aten):
    left_to_aten.add("mm")

    @torch.autocast(device, torch.bfloat16)
    def fn(x, a, b):
        y = x.sin()
        return F.linear(y, a) - F.linear(y, b)

    saved = compare(compiled, fn, *(leaf(n, 16, device=device) for n in (5, 8, 8)), tol=3e-2)
    assert saved.count((torch.bfloat16, (5, 16))) == 1
    # On a GPU the products give the weights' gradients in float32 at once.
    widens = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert len(library_calls(graphs, "mm.dtype")) == 2 * widens


@pytest.mark.parametrize("rows, first", [(4, (4, 16)), (64, (32, 16))])
def test_product_with_the_larger_saved_operand_runs_first(device, compiled, graphs, rows, first):
    def fn(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, weight)

    compare(compiled, fn, leaf(rows, 16, device=device), leaf(32, 16, device=device), tol=3e-2)
    [[_, shape, _]] = library_calls(graphs[1:], "aten.mm")[0].args[-1]
    assert shape == first


def test_gradient_finds_the_largest_element(device, compiled):
    def fn(x, y, shift):
        product = x * y  # It has two readers in the forward, and so is rounded there.
        return (product.exp() * x + shift).norm(torch.inf, dim=1).sum() + product.sum()

    args = [leaf(8, 16, device=device, dtype=torch.bfloat16) for _ in range(3)]
    (*_, shift_grad), _ = run_and_differentiate(compiled(fn), *args)
    torch.testing.assert_close(shift_grad.abs().sum(1), shift_grad.new_ones(8))


def test_equal_results_have_their_own_storage(device, compiled):
    x = leaf(4, 4, device=device)
    results = compiled(lambda t: (t.sin(), t.sin(), t.sin().t(), t.clone(), t + 0))(x)
    assert len({t.data_ptr() for t in (x, *results)}) == 6


def test_pooled_channels_last_backward_is_fused(device, compiled, left_to_aten):
    x = leaf(2, 4, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    compare(compiled, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), x)


def _ordered(n, device):
    return torch.arange(n, device=device)[None] <= torch.arange(n, device=device)[:, None]


def _edited_through_a_view(n, device):
    mask = _ordered(n, device)
    mask[0].fill_(True)
    return mask


MASKS = {
    "ordered": (True, lambda n, device: _ordered(n, device).expand(2, 1, n, n)),
    "additive": (True, lambda n, device: torch.full((n, n), -torch.inf, device=device).triu(1)),
    "window": (False, lambda n, device: _ordered(n, device).triu(-2)),
    "finite": (False, lambda n, device: torch.full((n, n), -1.0, device=device).triu(1)),
    "one_element": (True, lambda n, device: _ordered(1, device)),  # It hides nothing.
    "edited": (False, _edited_through_a_view),
}


@pytest.mark.parametrize("name", MASKS)
def test_constant_causal_mask_becomes_a_flag(device, compiled, graphs, name):
    is_dropped, make_mask = MASKS[name]
    if (name, device) == ("one_element", "cuda"):
        pytest.skip("torch's own attention kernel refuses a mask that is expanded along the keys")

    def fn(packed):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        cache = torch.tensor([], device=device)
        k, v = torch.cat([cache, k], -2), torch.cat([cache, v], -2)
        return F.scaled_dot_product_attention(q, k, v, make_mask(8, device)).flatten()

    compare(compiled, fn, leaf(2, 8, 3, 4, 16, device=device), tol=2e-3)
    makes_mask = {"aten.arange", "aten.full"} & graphs[0].fused.keys()
    assert bool(makes_mask) != is_dropped
    assert "aten.cat" not in graphs[0].fused


def test_mask_that_is_an_argument_is_kept(device, compiled, check):
    run = compiled(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    for mask in (_ordered(8, device), _ordered(8, device).t().contiguous()):
        x = torch.randn(1, 2, 8, 16, device=device)
        torch.testing.assert_close(
            run(x, mask), F.scaled_dot_product_attention(x, x, x, mask), rtol=1e-3, atol=1e-3
        )


def test_weight_gradient_is_widened_in_its_product(monkeypatch):
    """The product that stores float32 exists only on a GPU, so this looks at the graph without running it."""
    monkeypatch.setattr(rewrites, "has_widening_product", lambda device: True)

    def fn(grad, x):
        return (grad.t() @ x).t().t().float(), (x.t() @ grad).t().float()

    graph = make_fx(fn, tracing_mode="fake")(torch.ones(5, 8).bfloat16(), torch.ones(5, 16).bfloat16()).graph
    for cast in graph.find_nodes(op="output")[0].all_input_nodes:
        rewrites.widen_in_product(cast)
    graph.lint()
    widened, transposed = graph.find_nodes(op="output")[0].all_input_nodes
    assert widened.target is torch.ops.aten.mm.dtype and widened.meta["val"].stride() == (16, 1)
    assert transposed.target is torch.ops.aten._to_copy.default
