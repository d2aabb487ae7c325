"""fusionfe against the real nvFuser, if that is installed. Recording needs no GPU; running does.

On awkward values nvFuser may differ, since eager is the oracle there. Such ops are reported as warnings, and
so are those that only nvFuser refuses.
"""

import warnings

import pytest
import torch

import fusionfe
from fusionfe import FusionDefinition
from fusionfe.executor.nvfuser import real_nvfuser, translate
from fusionfe.records.dtypes import DATA_TYPES
from fusionfe.records.elementwise import ELEMENTWISE
from tests.dsl.test_programs import PROGRAMS, flatten
from tests.samples import assert_same, operand_grid

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DTYPES = [torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def real(monkeypatch):
    monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
    try:
        return real_nvfuser()
    except ImportError:
        pytest.skip("needs the real nvFuser")


def define(calls, inputs):
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(x) for x in inputs]
        for call in calls.values():
            fd.add_output(call(fd.ops, *handles))
    return fd


def recordable(calls, inputs):
    """The calls that both record. Their results have the same dtype."""
    kept = {}
    for name, call in calls.items():
        try:
            fd = define({name: call}, inputs)
            theirs = translate(fd.program).fusion.outputs()[0]
        except RuntimeError:
            continue
        assert theirs.dtype().name == fd.fusion.outputs()[0].dtype().name, name
        kept[name] = call
    assert kept
    return kept


def run_both(calls, inputs):
    """Our result and theirs for each call. One fusion has them all, since nvFuser compiles slowly."""
    fd = define(calls, inputs)
    try:
        theirs = fd.execute(inputs, "nvfuser")
    except RuntimeError as error:
        if len(calls) == 1:
            warnings.warn(f"only nvFuser refuses {[*calls]}: {str(error)[:200]!r}", stacklevel=1)
            return {}
        halves = (dict(list(calls.items())[start::2]) for start in (0, 1))
        return {name: pair for half in halves for name, pair in run_both(half, inputs).items()}
    return dict(zip(calls, zip(fd.execute(inputs), theirs)))


def differing(results, part=...):
    found = {}
    for name, (ours, theirs) in results.items():
        try:
            assert_same(ours[part], theirs[part], tol=1e-4 if ours.dtype.to_real() is torch.float32 else None)
        except AssertionError as error:
            found[name] = " ".join(str(error).split())[:200]
    return found


def ordinary(dtype, *shape, least=-3):
    values = torch.randint(least, 6, shape)
    if dtype.is_floating_point or dtype.is_complex:
        return (values / 4 + torch.rand(shape, dtype=torch.promote_types(dtype, torch.float32)) / 5).to(dtype)
    return values.to(dtype)


def elementwise_calls(arities):
    def call(name, op):
        if name == "where":
            return lambda ops, x, y, z: ops.where(ops.ne(x, z), x, y)
        return lambda ops, *xs: getattr(ops, name)(*xs[: op.arity - op.scalars], *[1, 2][: op.scalars])

    return {name: call(name, op) for name, op in ELEMENTWISE.items() if op.arity in arities}


@each_dtype
@pytest.mark.parametrize("arities", [(1,), (2, 3, 4)], ids=["unary", "others"])
def test_elementwise(dtype, arities):
    count = 64
    plain = [ordinary(dtype, count, least=least) for least in (-3, 1, -3)]
    inputs = [torch.cat(parts) for parts in zip(plain, operand_grid(dtype, 3))]
    calls = recordable(elementwise_calls(arities), inputs)
    if torch.cuda.is_available():
        results = run_both(calls, [x.cuda() for x in inputs])
        assert results and not differing(results, slice(count))
        if names := list(differing(results)):
            warnings.warn(f"on awkward values of {dtype}, nvFuser differs in {names}", stacklevel=1)


@each_dtype
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_reductions_and_casts(dtype):
    names = ["sum", "prod", "max", "min"] + ["var"] * dtype.is_floating_point
    reductions = {name: lambda ops, x, name=name: getattr(ops, name)(x, [1]) for name in names}
    casts = {to: lambda ops, x, to=to: ops.cast(x, DATA_TYPES[to]) for to in DTYPES}
    x = ordinary(dtype, 40, 6)
    for calls in (recordable(reductions, [x]), recordable(casts, [x])):
        if torch.cuda.is_available():
            results = run_both(calls, [x.cuda()])
            assert results and not differing(results)


def one_of(program, number):
    with FusionDefinition() as fd:
        for result in flatten([list(program(fd))[number][0]]):
            fd.add_output(result)
    return fd


# nvFuser has no ATen calls, and its attention takes only 16-bit floats.
STEPS = [
    pytest.param(program, number, id=f"{program.__name__}-{number}")
    for program in PROGRAMS
    if program.__name__ not in ("opaque_calls", "attention")
    for number, _ in enumerate(program(FusionDefinition()))
]


@pytest.mark.parametrize(("program", "number"), STEPS)
def test_other_ops(program, number):
    fd = one_of(program, number)
    try:
        theirs = translate(fd.program)
        assert [x.ndim for x in theirs.fusion.outputs()] == [x.ndim for x in fd.fusion.outputs()]
        if not torch.cuda.is_available():
            return
        inputs = [x.cuda() if torch.is_tensor(x) else x for x in PROGRAMS[program]()]
        expected = fd.execute(inputs, "nvfuser")
    except RuntimeError as error:
        pytest.skip(f"only nvFuser refuses it: {str(error)[:200]!r}")
    if program.__name__ == "scans_and_sorts" and number in (1, 3):
        pytest.skip("nvFuser ignores a scan's `init`")
    results = fd.execute(inputs)
    if [x.dtype for x in expected[2:]] == [torch.int32] and program.__name__ == "reductions":
        expected = [*expected[:2], expected[2].long()]  # `welford` counts in the type of nvFuser's indices.
    assert not differing(dict(enumerate(zip(results, expected, strict=True))))


@needs_gpu
def test_updates_and_layouts():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1] * 4, True, stride_order=[3, 0, 2, 1])
        total, count = fd.define_tensor([-1]), fd.define_tensor([-1])
        raised = count + 1
        fd.ops.copy_to(count, raised)
        fd.add_output(x * fd.ops.broadcast(raised, [True, False, True, True]))
        fd.add_output(total + fd.ops.sum(x, [0, 2, 3]), alias_input=total)
    x = torch.randn(2, 8, 3, 5, device="cuda").contiguous(memory_format=torch.channels_last)
    results = []
    for backend in ("cuda", "nvfuser"):
        state = [torch.ones(8, device="cuda") for _ in range(2)]
        results.append(fd.execute([x, *state], backend) + state)
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)
        assert ours.stride() == theirs.stride()


MISUSES = """
    fd.define_tensor([-2]); fd.define_tensor([2**63]); fd.define_tensor([2.0])
    fd.define_tensor([2], [True] * 2); fd.define_tensor([2, 2], True, stride_order=[0, 0]); ops.add(x, "1")
    ops.sum(x, axis=0); ops.sum(x, [0.0]); ops.sum(x, [2]); ops.sum(x, []); ops.softmax(x)
    ops.max(x, [0], False, D.Int); ops.var(x, [0], -1); ops.size(x, 2); ops.permute(x, [0, 0])
    ops.permute(x, [0]); ops.slice(x, [-1, 0], [1, 1]); ops.slice(x, [2, 0], [1, 1])
    ops.slice(x, [0, 0], [1, 1], [2, 1]); ops.slice(x, [0], [1]); ops.reshape(x, [-1, -1])
    ops.reshape(x, [5, 2]); ops.squeeze(x, [2]); ops.squeeze(x, [0]); ops.cat([x, x], 2); ops.cat([], 0)
    ops.cat([x, ops.sum(x, 0)]); ops.pad(x, [1]); ops.pad(x, [1, 1], 1j); ops.where(x, x, x); ops.iota(2.5)
    ops.iota(2, 0, 0); ops.iota(2, 0.5, 1); ops.uniform(0, 1, [2], dtype=D.Int)
    ops.broadcast(x, [True, False]); ops.broadcast_in_dim(x, [3, 4], [0])
    ops.broadcast_in_dim(x, [3, 4], [0, 2]); ops.bitwise_and(x, x); ops.imag(x); ops.triu(ops.sum(x, 0))
    ops.index_select(x, ops.iota(2), 2); ops.cumsum(x, 2); ops.argsort(x, 2)
    ops.matmul(x, ops.cast(x, D.Half)); ops.linear(x, ops.sum(x, 0)); fd.execute([])
"""


def error_type(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.type


@pytest.mark.parametrize("code", [code.strip() for code in MISUSES.strip().replace("\n", ";").split(";")])
def test_misuse_raises_the_same_type(real, code):
    def misuse(module):
        with module.FusionDefinition() as fd:
            eval(code, {"fd": fd, "ops": fd.ops, "D": module.DataType, "x": fd.define_tensor([3, 4])})

    assert error_type(misuse, fusionfe) is error_type(misuse, real)


@needs_gpu
def test_bad_inputs_raise_the_same_type():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, 4], True) * fd.define_scalar(fusionfe.DataType.Int))
    x = torch.ones(4, 4, device="cuda")
    for inputs in ([x], [2, 2], [x, x], [x, 2.5], [x.double(), 2], [x[0], 2], [x[:, :3] + 1, 2], [x.T, 2]):
        assert issubclass(error_type(fd.execute, inputs), error_type(translate(fd.program).execute, inputs))


def recorded_from(text, module):
    scope = dict(vars(module))
    exec(text, scope)
    with module.FusionDefinition() as fd:
        scope["nvfuser_fusion"](fd)
    return fd


def test_what_nvfuser_prints_runs_here(real):
    """Its repro scripts hold its own lowering of each op, so they use forms that people do not write."""
    for program, number in (step.values for step in STEPS):
        fd = one_of(program, number)
        if program.__name__ == "scans_and_sorts":  # It leaves out a scan's `init`.
            continue
        try:
            text = repr(translate(fd.program))
            recorded_from(text, real)
        except (NameError, RuntimeError, TypeError):  # It cannot read all that it prints.
            continue
        again, inputs = recorded_from(text, fusionfe), PROGRAMS[program]()
        for got, want in zip(*(x.execute(inputs, device="cpu") for x in (again, fd)), strict=True):
            assert_same(got, want, f"{program.__name__}-{number}")
