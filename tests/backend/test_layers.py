"""Losses, pooling, indexing, quantisation and optimisers as models spell them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backend.scenarios import leaf, ramp, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


@pytest.fixture
def unbacked():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


@pytest.mark.parametrize("kind", ["labels", "pixels", "soft"])
def test_loss_smoothed_weighted_and_ignored(device, compiled, check, kind):
    """Smoothing, class weights and ignored labels combine, while the batch size changes."""
    if kind == "soft" and torch.__version__ < (2, 13):
        pytest.skip("Dynamo 2.11 cannot trace it")

    def fn(logits, target, weight):
        return F.cross_entropy(logits, target, weight, label_smoothing=0.15)

    def make(rows):
        tail = (3, 5) if kind == "pixels" else ()
        target = torch.randint(11, (rows, *tail), device=device)
        target[::3] = -100
        if kind == "soft":
            target = torch.randn(rows, 11, device=device).softmax(1).requires_grad_()
        return leaf(rows, 11, *tail, device=device), target, torch.rand(11, device=device) + 0.2

    run = compiled(fn, dynamic=True)
    for rows in (7, 12):
        check(with_grads(run), with_grads(fn), lambda: make(rows))


def test_loss_in_chunks_with_a_wholly_ignored_chunk(device, compiled, check):
    """Per-chunk losses written into slices of one buffer add up, also where a chunk has no label."""

    def fn(hidden, head, target):
        losses = hidden.new_zeros(len(target))
        for start in range(0, len(target), 4):
            part = slice(start, start + 4)
            losses[part] = F.cross_entropy(hidden[part] @ head.T, target[part], reduction="none")
        return losses.sum() / (target != -100).sum()

    def make():
        target = torch.randint(37, (11,), device=device)
        target[3:8] = -100
        return leaf(11, 6, device=device), leaf(37, 6, device=device), target

    check(with_grads(compiled(fn)), with_grads(fn), make)


def test_loss_kl_with_half_teacher_and_zero_probabilities(device, compiled, check):
    """A 16-bit teacher with exact zeros gives a finite float32 distillation loss and gradient."""

    def fn(student, teacher):
        return F.kl_div((student / 2).log_softmax(-1), teacher, reduction="batchmean") * 4

    def make():
        teacher = torch.randn(6, 19, device=device)
        teacher[:, 12:] = -torch.inf
        return leaf(6, 19, device=device), teacher.softmax(-1).half()

    check(with_grads(compiled(fn)), with_grads(fn), make, tol=2e-3)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.max_pool2d(x, 2, 3, ceil_mode=True),
    ],
    ids=["average", "average_padded", "maximum"],
)
def test_pool_window_that_overhangs_the_edge(device, compiled, check, pool):
    """With ceil_mode the last window has its own divisor, or is dropped, forward and backward."""
    run = compiled(pool)
    for height, width in [(8, 9), (6, 10), (9, 7)]:
        check(with_grads(run), with_grads(pool), lambda: leaf(2, 3, height, width, device=device))


@pytest.mark.parametrize(
    "settings",
    [{"padding_idx": 2, "scale_grad_by_freq": True}, {"max_norm": 1.0}, {"sparse": True}],
    ids=["by_frequency", "max_norm", "sparse"],
)
def test_embedding_options(device, compiled, settings):
    """Options that act only on the gradient or on the table are honoured."""
    reference = nn.Embedding(9, 5, **settings).to(device)
    module = copy.deepcopy(reference)
    ids = torch.tensor([[2, 4, 4], [8, 4, 2]], device=device)
    results = []
    for table, run in [(module, torch.compile(module, backend="fusionfe")), (reference, reference)]:
        out = run(ids)
        out.backward(ramp(out))
        results.append((out, table.weight, table.weight.grad.to_dense(), table.weight.grad.is_sparse))
    torch.testing.assert_close(*results)


def test_negative_token_is_an_error(device, compiled):
    """An embedding refuses id -1, as eager does, and does not wrap around."""
    run = compiled(lambda ids, table: F.embedding(ids, table) + 1)
    table, good = torch.randn(6, 4, device=device), torch.tensor([0, 5, 1], device=device)
    with pytest.raises((IndexError, RuntimeError)):
        run(torch.tensor([0, -1, 3], device=device), table).cpu()
        run(good, table).cpu()


def test_sliding_window_cache(device, compiled, check):
    """A full cache rolls by one and takes the new key; an unfilled one only takes it."""

    def fn(cache, key, position):
        size = cache.shape[2]
        order = (torch.arange(size, device=cache.device) + (position >= size)) % size
        cache.copy_(cache[:, :, order])
        cache.index_copy_(2, position.clamp(max=size - 1), key)
        return cache.sum(2)

    def make(step):
        tensors = torch.randn(2, 2, 8, 16, device=device), torch.randn(2, 2, 1, 16, device=device)
        return *tensors, torch.tensor([step], device=device)

    run = compiled(fn)
    for step in (3, 7, 8, 20):
        check(run, fn, lambda: make(step))


def test_paged_cache_written_through_a_flat_view(device, compiled, check):
    """Slots written through a flattened view reach the pool and a later read."""

    def fn(pool, slots, values):
        pool.view(-1, 4)[slots] = values
        return pool[1] * 2

    def make():
        slots = torch.tensor([9, 0, 23, 8], device=device)
        return torch.randn(3, 8, 4, device=device), slots, torch.randn(4, 4, device=device)

    check(compiled(fn), fn, make, exact=True)


def test_gradient_of_an_overwritten_slice(device, compiled, check):
    """An expanded gradient passes around a slice or diagonal that was overwritten."""

    def fn(x, rows, line):
        return x.slice_scatter(rows, 0, 0, 2).sum(0) + x.diagonal_scatter(line).sum()

    def make():
        return leaf(5, 5, device=device), leaf(2, 5, device=device), leaf(5, device=device)

    check(with_grads(compiled(fn)), with_grads(fn), make)


def test_cumsum_of_a_constant_mask_keeps_its_dtype(device, compiled, check):
    """Positions counted from a boolean mask come in the dtype that was asked for."""

    def fn(x):
        counts = torch.ones_like(x, dtype=torch.bool).cumsum(1, dtype=x.dtype)
        return counts, (counts / counts[:, -1:]).sin() @ x.mT, (x > 0).cumsum(-1) - 1

    check(compiled(fn), fn, lambda: torch.randn(3, 9, device=device).to(torch.bfloat16), tol=3e-2)


def test_sampling_filter_with_changing_settings(device, compiled, check):
    """Temperature, top-k and top-p change between calls."""

    def fn(logits, temperature, k, p):
        logits = logits / temperature
        logits = logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)
        ranked, order = logits.sort(descending=True, stable=True)
        mass = ranked.softmax(-1)
        dropped = mass.cumsum(-1) - mass > p
        return logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf).softmax(-1)

    run = compiled(fn)
    for settings in [(0.7, 5, 0.9), (1.3, 9, 0.5), (0.4, 3, 0.75), (2.0, 1, 0.3)]:
        check(run, fn, lambda: (torch.randn(3, 40, device=device), *settings))


def test_spectral_layer_whose_fft_has_unusual_strides(device, compiled, check):
    """A transform over leading dims, between fused work, as in a Fourier neural operator."""

    def fn(x, gains):
        spectrum = torch.fft.rfft2(F.gelu(x).permute(0, 2, 3, 1), dim=(1, 2))
        back = torch.fft.irfft2(spectrum * gains, s=x.shape[2:], dim=(1, 2))
        return (back.permute(0, 3, 1, 2) + x).flatten(2) * spectrum.real.mean()

    def make():
        return leaf(2, 3, 6, 8, device=device), leaf(6, 5, 3, device=device)

    check(with_grads(compiled(fn)), with_grads(fn), make, tol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
def test_quant_float8_row_scales(device, compiled, check, dtype):
    """Scaled casts to 8-bit floats and back give eager's bytes."""

    def fn(x):
        top = torch.finfo(dtype).max
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-8) / top
        small = (x.float() / scale).clamp(-top, top).to(dtype)
        return small.view(torch.uint8), small.t().contiguous().view(torch.uint8), small.float() * scale

    check(compiled(fn), fn, lambda: torch.randn(6, 48, device=device).to(torch.bfloat16))


def test_quant_weights_packed_in_another_dtype(device, compiled, check):
    """Nibbles that are stored as floats are viewed as bytes, unpacked and multiplied."""

    def fn(x, stored, scale):
        packed = stored.view(torch.uint8)
        levels = torch.stack([packed >> 4, packed & 15], -1).flatten(1).to(torch.int8) - 8
        return x @ (levels * scale).T

    def make():
        return leaf(3, 16, device=device), torch.randn(5, 2, device=device), leaf(5, 1, device=device)

    check(with_grads(compiled(fn)), with_grads(fn), make)


def test_quant_stochastic_rounding_by_bits(device, compiled):
    """Random low bits added to a float's pattern round it up as often as they should."""

    def fn(weight, exact):
        bits = torch.randint_like(exact, 0, 1 << 16, dtype=torch.int32).add_(exact.view(torch.int32))
        weight.copy_(bits.bitwise_and_(-(1 << 16)).view(torch.float32))

    weight = torch.zeros(4000, device=device, dtype=torch.bfloat16)
    compiled(fn)(weight, torch.full((4000,), 1 + 2**-9, device=device))
    assert set(weight.tolist()) == {1.0, 1 + 2**-7}
    assert abs((weight > 1).float().mean().item() - 0.25) < 0.04


@pytest.mark.parametrize("foreach", [False, True])
def test_optim_kahan_compensation_in_bfloat16(device, compiled, foreach):
    """Steps too small for a bfloat16 weight are kept in its compensation buffer, and add up."""

    def step(weight, carry, update):
        if foreach:
            torch._foreach_add_([carry], [update])
            before = weight.clone()
            torch._foreach_add_([weight], [carry])
            torch._foreach_add_([carry], torch._foreach_sub([before], [weight]))
        else:
            carry.add_(update)
            before = weight.clone()
            weight.add_(carry)
            carry.add_(before.sub_(weight))

    ends = []
    for run in (compiled(step), step):
        weight, carry, update = (
            torch.full((64,), v, device=device, dtype=torch.bfloat16) for v in (1.0, 0.0, 2**-10)
        )
        for _ in range(64):
            run(weight, carry, update)
        ends.append(weight)
    assert ends[1][0] == 1.0625
    torch.testing.assert_close(*ends, rtol=0, atol=2**-7)


@pytest.mark.parametrize("tensor_rate", [False, True])
def test_optim_adamw_under_a_one_cycle_schedule(device, compiled, tensor_rate):
    """The rate and the first beta change on every step, and no step uses stale ones."""
    ends = []
    for is_compiled in (True, False):
        torch.manual_seed(2)
        weights = [leaf(5, 3, device=device), leaf(7, device=device)]
        rate = torch.tensor(0.1) if tensor_rate else 0.1
        optimiser = torch.optim.AdamW(weights, rate, foreach=not tensor_rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=8)
        step = torch.compile(optimiser.step, backend="fusionfe") if is_compiled else optimiser.step
        for turn in range(4):
            for w in weights:
                w.grad = ramp(w) * (turn - 1.5) + w.detach()
            step()
            schedule.step()
        ends.append(weights)
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


def test_experts_pick_their_tokens(device, compiled, check, unbacked):
    """Each expert gets the rows that chose it, which may be none."""

    def fn(x, gate, experts):
        share, choice = (x @ gate).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in range(3):
            (rows,) = torch.where(choice == number)
            out.index_add_(0, rows, F.silu(x[rows] @ experts[number]) * share[rows, None])
        return out

    def make(tokens):
        return leaf(tokens, 4, device=device), leaf(4, 3, device=device), leaf(3, 4, 4, device=device)

    run = compiled(fn)
    for tokens in (9, 2):
        check(with_grads(run), with_grads(fn), lambda: make(tokens))


def test_tokens_split_by_counts(device, compiled, check, unbacked):
    """Rows are split by counts read from a tensor, normalised and joined again."""

    def fn(x, counts, w):
        parts = x.split(counts.tolist())
        return torch.cat([F.layer_norm(part @ w[i], [4]) for i, part in enumerate(parts)]).tanh()

    run = compiled(fn)
    for counts in ([3, 2, 4], [0, 8, 1]):

        def make():
            return (
                leaf(9, 4, device=device),
                torch.tensor(counts, device=device),
                leaf(3, 4, 4, device=device),
            )

        check(with_grads(run), with_grads(fn), make, tol=1e-3)


def test_softmax_over_graph_edges(device, compiled, check, unbacked):
    """Edges are normalised per node with a scattered maximum; the node count is read from the index."""

    def fn(scores, node):
        blank = scores.new_zeros(int(node.max()) + 1, scores.shape[1])
        spread = node[:, None].expand_as(scores)
        powers = (
            scores - blank.scatter_reduce(0, spread, scores * 1.5, "amax", include_self=False)[node]
        ).exp()
        return powers / (blank.scatter_add(0, spread, powers)[node] + 0.1)

    run = compiled(fn, dynamic=True)
    for edges in (7, 12):
        check(
            with_grads(run),
            with_grads(fn),
            lambda: (leaf(edges, 3, device=device), torch.randint(5, (edges,), device=device)),
        )


def _gate(x, w):
    return (x @ w).softmax(-1) * x.sigmoid()


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="aot_compile is not on by default")
def test_saved_function_is_loaded_again(device, compiled, check, tmp_path):
    """A function that is compiled ahead of time can be written to a file and read back."""

    def make():
        return torch.randn(3, 4, device=device), torch.randn(4, 4, device=device)

    path = str(tmp_path / "gate.bin")
    compiled(_gate).aot_compile((make(), {})).save_compiled_function(path)
    torch.compiler.reset()
    with open(path, "rb") as file:
        check(torch.compiler.load_compiled_function(file), _gate, make)


def test_subclass_jagged_batch_in_training(device, compiled, check):
    """A jagged nested tensor passes through a linear layer and a norm, and back."""

    def fn(batch, w):
        return F.gelu(F.layer_norm(F.linear(batch, w), [6]))

    def on_values(fn):
        return with_grads(
            lambda values, offsets, w: fn(torch.nested.nested_tensor_from_jagged(values, offsets), w).values()
        )

    run = compiled(fn)
    for ends in ([0, 3, 4, 9], [0, 5, 7, 12]):

        def make():
            return (
                leaf(ends[-1], 4, device=device),
                torch.tensor(ends, device=device),
                leaf(6, 4, device=device),
            )

        check(on_values(run), on_values(fn), make, tol=1e-3)
