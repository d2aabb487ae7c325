"""Random source lines for torch programs, on operands `x` and `y` of which `x` has the given shape.

They need not be valid: eager decides. Results of library ops are made contiguous, because tracing may give
them other strides than eager does, and with those other answers to what a later `reshape` shares.
"""

import math
from typing import NamedTuple


class Statement(NamedTuple):
    lines: list[str]
    setup: tuple[str, ...] = ()  # run once, outside the function
    between: tuple[str, ...] = ()  # run between calls


def view(rng, x, shape):
    d, e = (rng.randrange(len(shape)) for _ in range(2))
    before, half = ":, " * d, shape[d] // 2
    return rng.choice(
        [
            f"{x}.transpose({d}, {e})",
            f"{x}.movedim({d}, {e})",
            f"{x}[{before}{rng.choice(['1:', ':-1', '::2', '1::3', f'{half}:', '0', '-1', 'None'])}]",
            f"{x}[{before}{rng.choice(['1:', ':-1', '::2', f':{half + 1}'])}]",
            f"{x}.flatten({min(d, e)}, {max(d, e)})",
            f"{x}.unflatten({d}, ({rng.choice([2, 3, 4])}, -1))",
            f"{x}.chunk(2, {d})[{rng.randrange(2)}]",
            f"{x}.diagonal(0, {d}, {e})",
            f"{x}.unfold({d}, 2, {rng.choice([1, 2])})",
            f"{x}[None].expand(3, *{x}.shape)",
            f"{x}.contiguous()",
            f"{x}.detach()",
        ]
    )


def computed(rng, x, y, shape):
    d, e = (rng.randrange(len(shape)) for _ in range(2))
    dims, keep = sorted({d, e}), rng.random() < 0.6
    return rng.choice(
        [
            *(f"{x} {op} {y}" for op in "++--**"),
            f"{x} / ({y}.square() + 1)",
            f"{x}.{rng.choice(['tanh', 'sigmoid', 'sin', 'neg', 'clone', 'erf'])}()",
            f"F.{rng.choice(['gelu', 'silu', 'softplus', 'elu'])}({x})",
            f"{x}.{rng.choice(['sum', 'mean', 'logsumexp'])}({dims}, {keep})",
            f"{x}.var({dims}, correction=0, keepdim={keep})",
            f"{x}.{rng.choice(['softmax', 'log_softmax', 'cumsum', 'logcumsumexp'])}({d})",
            f"{x}.index_add({d}, torch.arange({shape[d]}, device={x}.device) // 2, {x}.tanh())",
            f"F.layer_norm({x}, {x}.shape[{d}:], eps=0.1)",
            f"F.rms_norm({x}, {x}.shape[{d}:], eps=0.1)",
            f"F.group_norm({x}, {rng.choice([1, 2])}, eps=0.1)",
            f"F.batch_norm({x}, None, None, training=True, eps=0.1).contiguous()",
            f"F.batch_norm({x}, None, None, None, None, True, 0.1, 0.1).contiguous()",
            f"torch.var_mean({x}, {rng.choice([d, dims, f'{d}, False', f'dim={d}, correction=0', False])})"
            f"[{rng.randrange(2)}]",
            f"torch.{rng.choice(['cat', 'stack'])}([{x}, {y}], {d})",
            f"F.pad({x}, ({rng.randint(-1, 2)}, {rng.randint(0, 3)}), value=0.5)",
            f"{x}.{rng.choice([f'flip({d})', f'roll({rng.randint(-3, 3)}, {d})', 'tril()'])}",
            f"{x}.repeat_interleave(2, {d})",
            f"{x}.index_select({d}, torch.arange(5, device={x}.device) * 3 % {x}.shape[{d}])",
            f"torch.where(torch.arange({x}.shape[-1], device={x}.device) % 3 == 0, {x}, {y})",
            f"{x} @ {y}.mT * 0.1",
            f"torch.lerp({x}, {y}, 0.3)",
            f"(torch.complex({x}, {y}) * torch.polar({y}.exp(), {x}).conj()).imag + 1",
            f"torch.view_as_real(torch.view_as_complex(torch.stack([{x}, {y}], -1)).exp()).flatten(-2)",
            f"({x}.detach().view(torch.int64) & (2**63 - 1)).view(torch.float64) * {y}",
        ]
    )


def written(rng, x, y, shape):
    d = rng.randrange(len(shape))
    before = ":, " * d
    picks = f"torch.arange({x}.shape[{d}] - 1, -1, -2, device={x}.device)"
    mask = f"torch.arange({x}.shape[-1], device={x}.device) % 3 == 0"
    return rng.choice(
        [
            f"{x}[{before}{rng.choice(['0', '-1', '::2', picks])}] = {rng.choice(['2', f'{y}.mean()'])}",
            f"{x}[{before}1:] = {x}[{before}:-1].clone()",
            f"{x}.index_{rng.choice(['copy', 'add'])}_({d}, {picks}, {y}.index_select({d}, {picks}))",
            f"{x}.masked_fill_({mask}, -1)",
            f"torch._foreach_{rng.choice(['add', 'mul'])}_([{x}], [{y}])",
            f"F.silu({x}, inplace=True)",
            f"with torch.no_grad(): {x}.lerp_({y}, 0.1)",
            *(f"{x}.{op}_({y})" for op in ("add", "sub", "mul", "copy", "copy")),
            f"{x}.{rng.choice(['zero_()', 'fill_(0.5)', 'mul_(-0.5)', 'add_(1)', 'tanh_()', 'neg_()'])}",
            f"{x}.addcmul_({y}, {y}, value=0.1)",
        ]
    )


# Each of the following assigns to the name `t`, and may use other names that start with it.


def grad_mode(rng, t, x, y, shape):
    mode = rng.choice(["no_grad()", "enable_grad()", "enable_grad()", "set_grad_enabled(False)"])
    return Statement([f"with torch.{mode}: {t} = {rng.choice([computed(rng, x, y, shape), f'{x} * {y}'])}"])


def hook(rng, t, x, y, shape):
    """Writes in a backward only add, so it does not matter if a gradient of zeros gets there or none does."""
    if rng.random() < 0.4:
        return Statement([f"{t} = {x}.sin()", f"{t}.register_hook(lambda grad: grad * 0.5)"])
    lines = [f"{t} = {x}.sin()", f"{t}.register_hook(adding_to({t}_sum))"]
    return Statement(lines, (f"{t}_sum = torch.ones(())",))


def function(rng, t, x, y, shape):
    name = rng.choice(["SumsItsGradient", "SumsItsGradient", "SumsItsInput", "ScalesInPlace"])
    operand = f"{x}.cos()" if name == "ScalesInPlace" else x
    return Statement([f"{t} = {name}.apply({operand}, {t}_sum)"], (f"{t}_sum = torch.ones(())",))


def _hidden_write(rng, x):
    """Some of these leave the tensor's version counter alone."""
    return rng.choice(
        [
            f"{x}.data.mul_(0.5)",
            f"{x}.data[..., :2] = 1",
            f"{x}.detach()[..., 0] = 1",
            f"torch._foreach_add_([{x}], [torch.arange({x}.shape[-1], device={x}.device).to({x}.dtype)])",
            f"torch._foreach_mul_([{x}], 0.5)",
        ]
    )


def data(rng, t, x, y, shape):
    """Only on a tensor that nothing has saved yet: eager's backward would read the changed values."""
    return Statement([f"{t} = {x} + 1", _hidden_write(rng, t)])


def state(rng, t, x, y, shape):
    """Tensors that outlive the call, as an optimiser's do."""
    a, b = f"{t}_a", f"{t}_b"
    updates = [
        [f"{a}.lerp_({x}.detach().mean(), 0.1)", f"{b}[1:] += {y}.detach().mean()"],
        [f"torch._foreach_mul_([{a}, {b}], 0.9)", f"torch._foreach_add_([{a}], [{b}], alpha=0.1)"],
        [f"{a}.data.sub_({x}.data.mean())"],
        [f"{name}.data = torch.zeros(3, dtype={x}.dtype, device={x}.device)" for name in (a, b)],
    ]
    lines = [*rng.choice(updates), f"{t} = {x} + ({a} - {b}).sum()"]
    between = rng.choice([f"{a}.add_(1)", f"{a} = {a} * 2", f"{b}.data = {b} + 1"])
    return Statement(lines, (f"{a} = torch.randn(3)", f"{b} = torch.randn(3)"), (between,))


def attention(rng, t, x, y, shape):
    if math.prod(shape[:-1]) > 100:
        return None
    q, k, mask = f"{t}_q", f"{t}_k", f"{t}_mask"
    lines = [f"{q} = {x}.tanh().reshape(1, 1, -1, {x}.shape[-1])"]
    cache = rng.choice([f"{q}.new_empty(0)", f"{q}.new_empty(1, 1, 0, {q}.shape[3])"])
    keys = rng.choice(
        [f"{q}.flip(2)", f"torch.cat([{cache}, {q}.cos()], 2)", f"torch.cat([{cache}, {q}], 2)"]
    )
    lines.append(rng.choice(["", "", "with torch.no_grad(): "]) + f"{k} = {keys}")
    if rng.random() < 0.3:
        lines.append(_hidden_write(rng, k))
    square, diagonal = f"({q}.shape[2], {q}.shape[2])", rng.choice([0, 0, 0, 1])
    masks = [
        f"torch.ones({square}, dtype=torch.bool, device={q}.device).tril({diagonal})",
        f"torch.full({square}, -torch.inf, dtype={q}.dtype, device={q}.device).triu({diagonal + 1})",
        f"{q}.detach() @ {q}.detach().mT",
    ]
    how = rng.choice(["", ", is_causal=True", *[f", {mask}"] * 4])
    if mask in how:
        lines.append(f"{mask} = {rng.choice([*masks[:2], *masks])}")
        if rng.random() < 0.4:
            lines.append(_hidden_write(rng, mask))
    return Statement([*lines, f"{t} = F.scaled_dot_product_attention({q}, {k}, {k}{how}).contiguous()"])


def resize(rng, t, x, y, shape):
    rank = rng.randint(1, min(len(shape), 3))
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = rng.choice(["nearest", "nearest", "nearest-exact", "area", *smooth])
    factors = [
        2,
        3,
        0.5,
        round(rng.uniform(0.3, 3), 2),
        *(rng.randint(4, 99) for _ in range(4 * (rank == 1))),
    ]
    how = f"scale_factor={rng.choice(factors)}"
    if rng.random() < 0.3:
        how = f"size={[rng.randint(1, 3 * size) for size in shape[-rank:]]}"
    if mode in smooth:
        how += f", align_corners={rng.random() < 0.3}"
    image = f"{x}.reshape(1, -1, *{x}.shape[-{rank}:])"
    return Statement([f"{t} = F.interpolate({image}, mode={mode!r}, {how})[0].contiguous()"])


def _block(rng, a):
    """An expression with the shape of `a`. `untie` keeps the kinks away from where rounding would decide."""
    return rng.choice(
        [
            f"{a}.sin() * 0.8",
            f"{a}.softmax(-1) + {a}.mean()",
            f"F.layer_norm(untie({a}), {a}.shape[-1:], eps=0.1).relu()",
            f"F.max_pool2d(untie({a}).reshape(1, -1, {a}.shape[-1]), 3, 1, 1).reshape({a}.shape)",
            f"F.gelu({a}) * {a}.tanh()",
        ]
    )


def checkpoint(rng, t, x, y, shape):
    body = rng.choice([_block(rng, "a"), computed(rng, "a", "b", shape)])
    return Statement([f"{t} = checkpoint(lambda a, b: {body}, {x}.cos(), {y}.cos(), use_reentrant=False)"])


def dropout(rng, t, x, y, shape):
    """The operand has no zeros, so the result shows the mask, which eager is then given."""
    call = f"dropout({x}.sin() + 2, {t!r})"
    if rng.random() < 0.3:
        call = f"checkpoint(lambda a: dropout(a + 2, {t!r}), {x}.sin(), use_reentrant=False)"
    return Statement([f"{t}_kept = {call}; masks[{t!r}] = {t}_kept != 0", f"{t} = {t}_kept * {x}.cos()"])


def higher_order(rng, t, x, y, shape):
    first, second = (f"({_block(rng, 'a')}).contiguous()" for _ in range(2))
    start, count = f"{x}.cos().contiguous()", f"torch.zeros((), dtype=torch.int64, device={x}.device)"
    forms = [
        f"cond(untie({y}).sum() > 0, lambda a: {first}, lambda a: {second}, ({start},))",
        f"while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, {first}), ({count}, {start}))[1]",
        f"{t}_region({t}_region({start}))",
    ]
    if len(shape) > 1 and shape[0] < 7:
        step = f"lambda a, b: ({first} + b, a * b)"
        forms.append(f"scan({step}, {start}[0].clone(), {x}.sin().contiguous())[1].contiguous()")
    form = rng.choice(forms)
    setup = (f"{t}_region = region(lambda a: {first})",) if "_region" in form else ()
    # The clone may be updated in place, which autograd forbids for the result of such an op.
    return Statement([f"{t} = {form}.clone()"], setup)


def module(rng, t, x, y, shape):
    """A stock module, with what a training loop does to one between steps."""
    width, channels, rank = shape[-1], shape[min(1, len(shape) - 1)], max(len(shape) - 2, 1)
    linear = f"nn.Linear({width}, {rng.randint(2, 9)})"
    momentum = rng.choice([0.1, 0.3, None])
    made = rng.choice(
        [
            linear,
            f"nn.utils.parametrizations.{rng.choice(['spectral_norm', 'weight_norm'])}({linear})",
            f"nn.utils.spectral_norm({linear})",
            *[f"nn.BatchNorm{rank}d({channels}, 0.1, {momentum}, affine={rng.random() < 0.7})"] * 3,
            f"nn.InstanceNorm{rank}d({channels}, 0.1, affine=True, track_running_stats=True)",
            f"nn.GroupNorm({rng.choice([1, 2])}, {channels}, 0.1)",
            f"nn.{rng.choice(['LayerNorm', 'RMSNorm'])}({width}, 0.1)",
            f"nn.{rng.choice(['Conv', 'ConvTranspose'])}{rank}d({channels}, 4, 3, {rng.randint(1, 2)}, 1)",
            f"nn.{rng.choice(['AvgPool', 'AdaptiveAvgPool', 'ReflectionPad'])}{rank}d(2)",
            f"nn.{rng.choice(['GRUCell', 'RNNCell'])}({width}, 3)",
            f"nn.TransformerEncoderLayer({width}, 1, 4, 0.0, 'gelu', 0.1, batch_first=True)",
            f"nn.Sequential({linear}, nn.{rng.choice(['GLU()', 'Mish()', 'Softmax(-1)'])})",
            "RunningSum()",
        ]
    )
    m = f"{t}_module"
    between = rng.choice([f"{m}.train(not {m}.training)", f"replace_state({m})", f"scale_parameters({m})"])
    setup = f"{m} = {made}.train({rng.random() < 0.75})"
    return Statement([f"{t} = {m}({x}).contiguous()"], (setup,), (between,))


FEATURES = [
    grad_mode,
    hook,
    function,
    data,
    state,
    attention,
    resize,
    checkpoint,
    dropout,
    higher_order,
    module,
]
