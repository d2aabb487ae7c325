"""Random torch programs with views and in-place ops, compiled and compared with eager, gradients too.

All arithmetic is smooth and in float64, so one tight tolerance suits every program.
"""

import math
import os
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from tests.fuzz.cases import Input, arguments

_SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 33, 70]


class Mismatch(AssertionError):
    pass


class Program(NamedTuple):
    lines: tuple[str, ...]  # the body of a function of x0, x1...; `out` collects its results
    calls: tuple[tuple[Input, ...], ...]
    with_grad: tuple[int, ...]  # the inputs that require a gradient

    def function(self):
        parameters = ", ".join(f"x{i}" for i in range(len(self.calls[0])))
        body = "".join(f"    {line}\n" for line in ("out = []", *self.lines, "return out"))
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(f"def program({parameters}):\n{body}", scope)
        return scope["program"]

    def simpler(self):
        if len(self.calls) > 1:
            yield from (self._replace(calls=(call,)) for call in self.calls)
        if self.with_grad:
            yield self._replace(with_grad=())
        for i in reversed(range(len(self.lines))):
            yield self._replace(lines=self.lines[:i] + self.lines[i + 1 :])

    def script(self, backend):
        return "\n".join(
            [
                "import torch",
                "from tests.fuzz.cases import Input",
                "from tests.fuzz.programs import Program, check",
                "",
                "lines = (",
                *(f"    {line!r}," for line in self.lines),
                ")",
                f"calls = {self.calls!r}",
                f"check(Program(lines, calls, {self.with_grad}), {backend!r})\n",
            ]
        )


def _view(rng, x, shape):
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


def _computed(rng, x, y, shape):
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
            f"{x}.{rng.choice(['softmax', 'log_softmax', 'cumsum'])}({d})",
            f"F.layer_norm({x}, {x}.shape[{d}:], eps=0.1)",
            f"F.rms_norm({x}, {x}.shape[{d}:], eps=0.1)",
            f"F.group_norm({x}, {rng.choice([1, 2])}, eps=0.1)",
            f"F.batch_norm({x}, None, None, training=True, eps=0.1)",
            f"torch.{rng.choice(['cat', 'stack'])}([{x}, {y}], {d})",
            f"F.pad({x}, ({rng.randint(-1, 2)}, {rng.randint(0, 3)}), value=0.5)",
            f"{x}.{rng.choice([f'flip({d})', f'roll({rng.randint(-3, 3)}, {d})', 'tril()'])}",
            f"{x}.repeat_interleave(2, {d})",
            f"{x}.index_select({d}, torch.arange(5, device={x}.device) * 3 % {x}.shape[{d}])",
            f"torch.where(torch.arange({x}.shape[-1], device={x}.device) % 3 == 0, {x}, {y})",
            f"{x} @ {y}.mT * 0.1",
            f"torch.lerp({x}, {y}, 0.3)",
        ]
    )


def _written(rng, x, y, shape):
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


def _input(shape, offset, memory, order, gap):
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim] + gap
    return Input(torch.float64, tuple(shape), tuple(strides), gap + offset, memory, "normal")


def _calls(rng):
    shape = [rng.choice(_SIZES) for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))]
    while math.prod(shape) > 20_000:
        shape.remove(max(shape))
    layouts = []
    for number in range(rng.randint(1, 3)):
        rank = len(shape) if number == 0 or rng.random() < 0.7 else 1
        order = rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank)[::-1]
        layouts.append((rank, 0 if rng.random() < 0.15 else number, order, rng.choice([0, 0, 0, 1])))
    shapes = [shape, [shape[0] + 12, *shape[1:]]][: rng.choice([1, 1, 2])]
    calls = [(s, 0) for s in shapes] + [(shapes[-1], 3)] * (rng.random() < 0.2)  # Dynamo ignores offsets.
    return tuple(tuple(_input(s[len(s) - rank :], at, *rest) for rank, *rest in layouts) for s, at in calls)


def _overlaps(a, b):
    """Eager gives no defined result for a write from a tensor on the same memory."""
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _repeats(x):
    offsets = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(x.shape, x.stride(), 0)
    return offsets.unique().numel() < x.numel()


def random_program(rng):
    """Each new statement is kept if eager accepts the whole program with it."""
    calls = _calls(rng)
    memories = Counter(x.memory for x in calls[0])
    trains = rng.random() < 0.6
    with_grad = [
        i for i, x in enumerate(calls[0]) if trains and memories[x.memory] == 1 and rng.random() < 0.6
    ]
    program = Program((), calls, tuple(with_grad))
    names = [f"x{i}" for i in range(len(calls[0]))]

    def values(lines, names):
        whole = program._replace(lines=(*lines, f"out += [{', '.join(names)}]"))
        results = [_run(whole.function(), whole, call, "cpu")[0] for call in calls]
        return dict(zip(names, results[0]))

    scope, length = values((), names), rng.choice([3, 6, 10, 16])
    for _ in range(4 * length):
        x, y = (rng.choice([names[-1], rng.choice(names)]) for _ in range(2))
        kind, new, shape = rng.choice(["view", "view", "compute", "compute", "write"]), [], scope[x].shape
        if trains and len(program.lines) == length - 1:  # A late update, whose old value a gradient may need.
            kind, x = "write", rng.choice(names[: len(calls[0])])
        if len(program.lines) == length or not shape or not scope[y].ndim:
            continue
        if kind == "write" and _repeats(scope[x]):
            continue
        if kind == "write":
            line = _written(rng, x, f"{y}.clone()" if _overlaps(scope[x], scope[y]) else y, shape)
        else:
            new = [f"t{len(program.lines)}"]
            line = f"{new[0]} = {_view(rng, x, shape) if kind == 'view' else _computed(rng, x, y, shape)}"
        try:
            grown = values((*program.lines, line), names + new)
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(0 < v.numel() < 50_000 and v.ndim < 6 and v.abs().max() < 1e3 for v in grown.values()):
            program, scope, names = program._replace(lines=(*program.lines, line)), grown, names + new
    returned = [name for name in names if name == names[-1] or rng.random() < 0.25]
    returned += [f"{name}.detach()" for name in returned if trains and rng.random() < 0.2]
    return program._replace(lines=(*program.lines, *(f"out.append({name})" for name in returned)))


def _run(function, program, call, device):
    inputs, memories = arguments(call, device)
    for i in program.with_grad:  # Eager loses the gradient of a leaf that is a view, once it is updated.
        inputs[i] = inputs[i].detach().requires_grad_()
    leaves = [inputs[i] for i in program.with_grad]
    outputs = function(*inputs)
    wanted = [y for y in outputs if y.requires_grad]
    seeds = [torch.arange(y.numel(), dtype=y.dtype, device=device).cos().view(y.shape) for y in wanted]
    grads = torch.autograd.grad(wanted, leaves, seeds, materialize_grads=True) if wanted else ()
    return outputs, memories, grads


def _differences(got, want):
    for name, results, expected in zip(("output", "memory", "gradient"), got, want):
        if len(results) != len(expected):
            yield f"{len(results)} {name}s, expected {len(expected)}"
        for number, (a, b) in enumerate(zip(results, expected)):
            if a.shape != b.shape or a.dtype != b.dtype:
                yield f"{name} {number} is {a.dtype} {list(a.shape)}, expected {b.dtype} {list(b.shape)}"
            elif not (gap := (a - b).abs().max().item()) <= 1e-8 * (1 + b.abs().max().item()):
                yield f"{name} {number} is off by {gap}"
    sharing = [[[_overlaps(a, b) for b in (*side[1], *side[0])] for a in side[0]] for side in (got, want)]
    if sharing[0] != sharing[1]:
        yield f"outputs share memory as {sharing[0]}, expected {sharing[1]}"


def _compare(program, compiler, device):
    torch.compiler.reset()
    compiled = torch.compile(program.function(), backend=compiler, fullgraph=True)
    for number, call in enumerate(program.calls):
        want = _run(program.function(), program, call, device)
        difference = next(_differences(_run(compiled, program, call, device), want), None)
        if difference:
            raise Mismatch(f"call {number}: {difference}")


def check(program, backend="emulator"):
    """Raises if the backend differs from eager, or if it fails where torch's own tracing does not."""
    device = "cuda" if backend == "cuda" else "cpu"
    try:
        with mock.patch.dict(os.environ, FUSIONFE_BACKEND=backend):
            _compare(program, "fusionfe", device)
    except Mismatch:
        raise
    except Exception as error:
        try:
            _compare(program, "aot_eager", device)
        except Exception as theirs:
            if type(theirs) is type(error):
                return Counter({"refused by torch's tracing": 1})
        raise
    return Counter({"with gradients": int(bool(program.with_grad))})
