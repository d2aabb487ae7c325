"""`validate`, repro scripts, `fd.fusion` and `fd.fec`."""

import numpy
import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.executor.runtime import compile_cubin


def row_sums(dtype=DataType.Float):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=dtype)
        fd.add_output(fd.ops.cast(fd.ops.sum(x * 1, [1]), dtype))
    return fd


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-9), (torch.float32, 1e-3), (torch.bfloat16, 0.3), (torch.int64, 0.1)],
    ids=str,
)
def test_validate_passes_rounding_and_nothing_more(device, dtype, error):
    fd, x = row_sums(dtype), (torch.randn(40, 3000, device=device) * 4).to(dtype)
    expected = x.flip(1).sum(1)
    (out,) = fd.validate([x], [expected])
    assert torch.equal(out, fd.validate([x])[0])
    expected[7] += (error * expected.abs().max()).to(dtype)
    with pytest.raises(AssertionError, match=r"output 0 differs .* in 1 of 40 elements. At \[7\]"):
        fd.validate([x], [expected])


def test_validate_refuses_other_counts_shapes_and_nans():
    fd, x = row_sums(), torch.ones(1, 2)
    for references, phrase in (([], "Expected 1"), ([x.sum()], "sizes"), ([x[:, 0] * torch.nan], "nan")):
        with pytest.raises(AssertionError, match=phrase):
            fd.validate([x], references, backend="reference")


def test_validate_draws_and_updates_once(device):
    with FusionDefinition() as fd:
        count = fd.define_tensor([-1])
        fd.add_output(count + fd.ops.rand_like(count))
        fd.add_output(count + 1, alias_input=count)
    count = torch.zeros(50, device=device)
    torch.manual_seed(3)
    (out,) = fd.validate([count])
    torch.manual_seed(3)
    assert torch.equal(out, fd.execute([torch.zeros_like(count)])[0]) and (count == 1).all()


def test_validate_compares_attention_but_not_its_random_state(device):
    with FusionDefinition() as fd:
        q = fd.define_tensor([-1] * 4, dtype=DataType.Half)
        for result in fd.ops.sdpfa_fwd(q, q, q):
            fd.add_output(result)
    q = torch.randn(1, 2, 8, 8, device=device).half()
    out, logsumexp, *state = fd.validate([q])
    fd.validate([q], [out, logsumexp, *(torch.full(x.shape, 7).view(torch.uint64) for x in state)])
    with pytest.raises(AssertionError, match="output 1 differs"):
        fd.validate([q], [out, logsumexp + 1, *state])


def test_repro_script_makes_inputs_like_the_given_ones(device):
    tensors = [
        torch.randn(4, 6, device=device).T[::2],
        torch.tensor([2, 0, 1], device=device),
        torch.ones(1, 3, device=device).expand(2, 3).to(torch.float8_e4m3fn),
        torch.ones(0, 2, dtype=torch.bool, device=device),
        torch.ones(2, dtype=torch.uint64, device=device),
        torch.tensor(1j),
    ]
    with FusionDefinition() as fd:
        x, index, *_ = map(fd.from_pytorch, tensors)
        fd.add_output(
            fd.ops.reshape(fd.ops.index_select(x, index, 0) * fd.define_scalar(), fd.define_vector(2))
        )
    with pytest.raises(AssertionError, match="cannot provide a repro"):
        fd.last_repro_script()
    inputs = [*tensors, -float("inf"), [2, 6]]
    fd.execute(inputs, save_repro_inputs=True)
    for script in (fd.repro_script_for(inputs), fd.last_repro_script()):
        scope = {}
        exec(script, scope)
        assert scope["fd"].fusion == fd.fusion and scope["inputs"][len(tensors)] == -float("inf")
        for made, x in zip(scope["inputs"], tensors):
            assert (made.shape, made.stride(), made.dtype, made.device) == (
                x.shape,
                x.stride(),
                x.dtype,
                x.device,
            )


def test_fusion():
    with FusionDefinition() as fd:
        x, s = fd.define_tensor([-1, 4], [None, True]), fd.define_scalar()
        y = x * s
        fd.add_output(y)
    assert (fd.fusion.inputs(), fd.fusion.outputs(), fd.fusion.vals()) == ([x, s], [y], {x, s, y})
    assert row_sums().fusion == row_sums().fusion != fd.fusion
    assert fd.fusion.print_math() == repr(fd) and "__global__" in fd.fusion.print_kernel()


def test_fec(backend, device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.prod(fd.define_tensor([-1, -1]), [0]) * fd.define_tensor([], is_cpu=True))
    first, second = ([torch.ones(rows, 8, device=device), torch.tensor(2.0)] for rows in (3, 70))
    assert not hasattr(fd, "fec")
    for inputs in (first, second, first):
        fd.execute(inputs)
        assert fd.fec.get_most_recent_scheduled_ir() == str(fd.explain(inputs))
    assert fd.fec.get_scheduled_ir(second) == str(fd.explain(second)) != str(fd.explain(first))
    assert backend == "reference" or fd.fec.is_compiled(second)
    assert not fd.fec.is_compiled([torch.ones(5, 8, device=device), torch.tensor(2.0)])
    whole = fd.fec.get_cuda_kernel(first, intrinsic_code=True)
    assert "#include" not in whole and compile_cubin(whole, 90).registers


def test_options_are_checked():
    fd, x = row_sums(), torch.ones(2, 2)
    fd.execute([x], "reference", _enable_options=["fast_math"], _disable_options=None)
    for keyword in ("enable_option", "disable_option"):
        with pytest.raises(RuntimeError, match=f"Unrecognized {keyword}"):
            fd.execute([x], "reference", **{f"_{keyword}s": ["speed"]})


def test_forms_that_nvfuser_accepts(device, check, fused):
    def define(fd, x, weight, bias):
        ops, total = fd.ops, fd.ops.sum(x)
        index = ops.broadcast(ops.iota(ops.segment_set(2), 1), [True, False])
        for result in (ops.linear(x, weight, bias), ops.index_select(x, index, 1), ops.max(total, [2, 3])):
            fd.add_output(result)
        fd.add_output(ops.argsort(total, 0))

    def eager(x, weight, bias):
        return torch.einsum("mk,abk->mab", x, weight) + bias, x[:, 1:3], x.sum(), x.sum().argsort()

    check(fused(define), eager, lambda: [torch.randn(s, device=device) for s in ((5, 4), (2, 3, 4), (2, 3))])


def test_numpy_values_stand_for_lists_ints_and_bools():
    def program(listed, integer, boolean):
        with FusionDefinition() as fd:
            x = fd.define_tensor(listed([2, 3]), listed([True, False]), stride_order=listed([0, 1]))
            x = fd.ops.reshape(fd.ops.permute(x, listed([1, 0])), listed([-1, 2]))
            fd.add_output(fd.ops.sum(x, integer(-1), boolean(True)))
        return repr(fd)

    assert program(numpy.array, numpy.int64, numpy.bool_) == program(list, int, bool)
