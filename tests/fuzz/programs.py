"""Random torch programs, with the way in which each is called. `running.check` compares one with eager.

All arithmetic is in float64 and smooth where it is evaluated, so one tight tolerance suits every program.
"""

import math
from collections import Counter
from typing import NamedTuple

import torch

from tests.fuzz import statements
from tests.fuzz.cases import Input
from tests.fuzz.running import Side, overlaps
from tests.fuzz.statements import Statement

_SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 33, 70]


class Program(NamedTuple):
    lines: tuple[str, ...]  # the body of a function of x0, x1...; `out` collects its results
    calls: tuple[tuple[Input, ...], ...]
    with_grad: tuple[int, ...] = ()  # the inputs that require a gradient
    setup: tuple[str, ...] = ()  # makes the modules and tensors that the function reaches as globals
    between: tuple[str, ...] = ()  # runs before each call but the first
    way: str = "compile"  # or "make_traced", or "capability_mode"
    grad_mode: str = "enable_grad"  # around the call
    derivative: str | None = None  # one of `running.DERIVATIVES`
    budget: float = 1.0  # the partitioner's `activation_memory_budget`

    def simpler(self):
        if len(self.calls) > 1:
            yield from (self._replace(calls=(call,)) for call in self.calls)
            yield self._replace(calls=self.calls[:-1])
        for name in ("derivative", "with_grad", "grad_mode", "budget"):
            if getattr(self, name) != self._field_defaults[name]:
                yield self._replace(**{name: self._field_defaults[name]})
        if self.derivative not in (None, "first"):
            yield self._replace(derivative="first")
        for name in ("lines", "between", "setup"):
            lines = getattr(self, name)
            for i in reversed(range(len(lines))):
                yield self._replace(**{name: lines[:i] + lines[i + 1 :]})

    def script(self, backend):
        settings = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k, v)}
        return "\n".join(
            [
                "import torch",
                "from tests.fuzz.cases import Input",
                "from tests.fuzz.programs import Program",
                "from tests.fuzz.running import check",
                "",
                "lines = (",
                *(f"    {line!r}," for line in self.lines),
                ")",
                f"calls = {self.calls!r}",
                f"check(Program(lines, calls, **{settings!r}), {backend!r})\n",
            ]
        )


def _input(shape, offset, memory, order, gap):
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim] + gap
    return Input(torch.float64, tuple(shape), tuple(strides), gap + offset, memory, "normal")


def _calls(rng):
    shape = [rng.choice(_SIZES) for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))]
    while (shape[0] + 12) * math.prod(shape[1:]) > 40_000:
        shape.remove(max(shape))
    layouts = []
    for number in range(rng.randint(1, 3)):
        rank = len(shape) if number == 0 or rng.random() < 0.7 else 1
        order = rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank)[::-1]
        layouts.append((rank, 0 if rng.random() < 0.15 else number, order, rng.choice([0, 0, 0, 1])))
    shapes = [shape, [shape[0] + 12, *shape[1:]]][: rng.choice([1, 1, 1, 2])]
    calls = [(s, 0) for s in shapes] + [(shapes[-1], 3)] * (rng.random() < 0.2)  # Dynamo ignores offsets.
    calls += calls[-1:] * rng.choice([0, 1, 1, 2])
    return tuple(tuple(_input(s[len(s) - rank :], at, *rest) for rank, *rest in layouts) for s, at in calls)


def _repeats(x):
    offsets = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(x.shape, x.stride(), 0)
    return offsets.unique().numel() < x.numel()


def _empty_program(rng, features):
    calls = _calls(rng)
    way = rng.choice(["compile"] * 5 + ["make_traced"] * 2 + ["capability_mode"])
    needs_backward = not {statements.hook, statements.function, statements.checkpoint}.isdisjoint(features)
    # The capability mode leaves whatever needs a gradient to ATen.
    if not needs_backward and rng.random() < (0.8 if way == "capability_mode" else 0.35):
        return Program((), calls, way=way, grad_mode=rng.choice(["enable_grad", "no_grad", "inference_mode"]))
    memories = Counter(x.memory for x in calls[0])
    with_grad = tuple(i for i, x in enumerate(calls[0]) if memories[x.memory] == 1 and rng.random() < 0.7)
    derivatives = ["first"] * 4 + ["second"] * 2
    if way == "compile":
        derivatives += ["twice", "batched", "of_sign", "checkpointed", "forward"]
    is_off = statements.grad_mode in features and rng.random() < 0.5
    return Program(
        (),
        calls,
        with_grad,
        way=way,
        grad_mode="no_grad" if is_off else "enable_grad",
        derivative=rng.choice(derivatives),
        budget=rng.choice([1.0, 1.0, 1.0, 0.0, 0.0, 0.3]) if way == "compile" else 1.0,
    )


def _values(program, names):
    """What each name holds at the end of each call. It raises unless eager accepts all the calls."""
    side = Side(program._replace(lines=(*program.lines, f"out += [{', '.join(names)}]")), "cpu")
    results = [side.call(call) for call in program.calls]
    for result in results:
        if not all(0 < x.numel() < 50_000 and x.ndim < 6 and x.abs().max() < 1e3 for x in result["output"]):
            raise ValueError("a result is empty or too large")
        if not all(x.isfinite().all() for x in (*result["gradient"], *result["state"])):
            raise ValueError("a gradient or the state is not finite")
    return dict(zip(names, zip(*(result["output"] for result in results))))


def _statement(rng, kind, new, x, y, scope):
    shape = scope[x][0].shape
    if kind == "view":
        return Statement([f"{new} = {statements.view(rng, x, shape)}"])
    if kind == "compute":
        return Statement([f"{new} = {statements.computed(rng, x, y, shape)}"])
    if kind != "write":
        return kind(rng, new, x, y, shape)
    # Eager gives no defined result for a write to repeated elements, or from a tensor on the same memory.
    source = f"{y}.clone()" if any(map(overlaps, scope[x], scope[y])) else y
    return None if any(map(_repeats, scope[x])) else Statement([statements.written(rng, x, source, shape)])


def random_program(rng):
    """Each new statement is kept if eager accepts the whole program with it.

    A program draws on few features, so that it has several statements of each and they meet.
    """
    features = rng.sample(statements.FEATURES, rng.choice([0, 1, 1, 1, 2, 2, 3]))
    program = _empty_program(rng, features)
    if program.derivative == "checkpointed":  # Eager may stop its second run early, so effects would differ.
        features = [
            f for f in features if f not in (statements.state, statements.function, statements.module)
        ]
    if program.derivative == "second" and program.way != "compile":  # torch's `while_loop` gets it wrong.
        features = [f for f in features if f is not statements.higher_order]
    writes = program.derivative != "checkpointed"
    kinds = ["view", "view", "compute", "compute", *(["write"] if writes else []), *features * 3]
    names = [f"x{i}" for i in range(len(program.calls[0]))]
    scope, count = _values(program, names), 0
    length = rng.choice([2, 3, 5, 8] if features else [3, 6, 10, 16])
    for _ in range(4 * length):
        x, y = (rng.choice([names[-1], rng.choice(names)]) for _ in range(2))
        kind, new = rng.choice(kinds), f"t{count}"
        if writes and program.with_grad and count == length - 1 and rng.random() < 0.6:
            # A late update, whose old value a gradient may need.
            kind, x = "write", rng.choice(names[: len(program.calls[0])])
        if count == length or not scope[x][0].ndim or not scope[y][0].ndim:
            continue
        if not (statement := _statement(rng, kind, new, x, y, scope)):
            continue
        grown = program._replace(
            lines=(*program.lines, *statement.lines),
            setup=program.setup + statement.setup,
            between=program.between + statement.between,
        )
        more = names if kind == "write" else [*names, new]
        try:
            scope = _values(grown, more)
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError):
            continue
        program, names, count = grown, more, count + 1
        if kind is statements.higher_order:  # Each takes seconds to trace.
            kinds = [other for other in kinds if other is not kind]
    unused = [name for name in names if sum(name in line for line in program.lines) == 1]
    returned = [n for n in names if n == names[-1] or rng.random() < (0.7 if n in unused else 0.25)]
    returned += [f"{name}.detach()" for name in returned if program.with_grad and rng.random() < 0.2]
    return program._replace(lines=(*program.lines, *(f"out.append({name})" for name in returned)))
