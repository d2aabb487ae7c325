"""In-place updates, copy_to and the list of outputs."""

import pytest
import torch
import torch.nn.functional as F

from fusionfe import DataType

SIDE = 1024  # A race between thread blocks only shows when there are many blocks.


# In-place updates and aliasing


def test_updated_scalar_tensor_is_broadcast_with_one_value(device, check, fused):
    """A one-element input that is updated and broadcast is advanced once for all elements."""

    def define(fd, x, step):
        advanced = fd.ops.add(step, fd.define_scalar(1.0))
        fd.add_output(advanced, alias_input=step)
        fd.add_output(fd.ops.mul(x, fd.ops.broadcast(advanced, [True])))

    def make():
        return torch.randn(2 * SIDE * SIDE, device=device), torch.tensor(3.0, device=device)

    check(fused(define), lambda x, step: x * step.add_(1), make)


@pytest.mark.parametrize("split", [False, True])
def test_reader_sees_old_value_however_the_fusion_is_split(device, check, fused, split):
    """A read of an updated input sees the old value, even from a later segment."""

    def define(fd, state, batch):
        fd.add_output(fd.ops.neg(state), alias_input=state)
        scaled = fd.ops.tanh(batch)
        if split:
            scaled = fd.ops.segment_set(scaled)
        fd.add_output(fd.ops.mul(scaled, fd.ops.broadcast(state, [True, False])))

    def eager(state, batch):
        out = batch.tanh() * state
        state.neg_()
        return out

    def make():
        return torch.randn(96, device=device), torch.randn(700, 96, device=device)

    check(fused(define), eager, make)


def test_update_from_own_transpose(device, check, fused):
    """A matrix can be overwritten with a function of its own transpose."""

    def define(fd, x):
        fd.add_output(fd.ops.sub(x, fd.ops.permute(x, [1, 0])), alias_input=x)

    def eager(x):
        x.copy_(x - x.t())

    check(fused(define), eager, lambda: torch.randn(SIDE, SIDE, device=device))


def test_swap_two_inputs(device, check, fused):
    """Two inputs that are each updated from the other exchange their contents."""

    def define(fd, a, b):
        fd.add_output(fd.ops.set(b), alias_input=a)
        fd.add_output(fd.ops.set(a), alias_input=b)

    def eager(a, b):
        old_a = a.clone()
        a.copy_(b)
        b.copy_(old_a)

    def make():
        return torch.randn(37, 53, device=device), torch.randn(37, 53, device=device)

    check(fused(define), eager, make, exact=True)


def test_overlapping_views_after_a_call_with_separate_tensors(device, check, fused):
    """Overlap between an updated input and another input is detected on every call."""
    n = SIDE * SIDE

    def define(fd, dest, src):
        fd.add_output(fd.ops.add(dest, src), alias_input=dest)

    def eager(dest, src):
        dest.copy_(dest + src)

    def separate():
        return torch.randn(n, device=device), torch.randn(n, device=device)

    def overlapping():
        base = torch.randn(n + 4096, device=device)
        return base[4096:], base[:n]

    run = fused(define)
    check(run, eager, separate)
    check(run, eager, overlapping)


def test_update_of_strided_input_leaves_the_gaps_alone(device, check, fused):
    """An update writes through the input's own strides and touches nothing between them."""

    def define(fd, x):
        fd.add_output(fd.ops.abs(x), alias_input=x)

    def eager(x):
        x.abs_()

    check(fused(define), eager, lambda: torch.randn(6, 11, device=device)[:, 2:9].t(), exact=True)


# copy_to and the list of outputs


def _two_matrices(device):
    return lambda: (torch.randn(9, 14, device=device), torch.randn(9, 14, device=device))


def test_copy_to_from_an_input_with_no_arithmetic(device, check, fused):
    """A fusion that is only a copy between inputs performs it and returns nothing."""

    def define(fd, dest, src):
        fd.ops.copy_to(dest, src)

    def eager(dest, src):
        dest.copy_(src)

    check(fused(define), eager, _two_matrices(device), exact=True)


def test_copy_to_result_is_the_destination_and_source_is_not(device, check, fused):
    """The result of copy_to shares memory with the destination; the returned source does not."""

    def define(fd, dest, x):
        src = fd.ops.tanh(x)
        fd.add_output(fd.ops.copy_to(dest, src))
        fd.add_output(src)

    def eager(dest, x):
        src = x.tanh()
        return dest.copy_(src), src

    (updated, src), (dest, _) = check(fused(define), eager, _two_matrices(device))
    assert updated.data_ptr() == dest.data_ptr()
    assert src.data_ptr() != dest.data_ptr()


def test_copy_to_the_same_input_twice(device, check, fused):
    """Two copies into one input apply in order, and each read sees the value of its time."""

    def define(fd, state, x):
        before = fd.ops.neg(state)
        first = fd.ops.copy_to(state, fd.ops.cos(x))
        between = fd.ops.exp(first)
        fd.ops.copy_to(first, between)
        for out in (before, between, fd.ops.add(state, x)):
            fd.add_output(out)

    def eager(state, x):
        before = -state
        between = state.copy_(x.cos()).exp()
        state.copy_(between)
        return before, between, state + x

    check(fused(define), eager, _two_matrices(device))


def test_copy_to_an_intermediate(device, check, fused):
    """Copying into an intermediate changes its later reads and no input."""

    def define(fd, x, y):
        scratch = fd.ops.exp(x)
        fd.add_output(fd.ops.neg(scratch))
        fd.add_output(fd.ops.mul(fd.ops.copy_to(scratch, y), x))

    def eager(x, y):
        scratch = x.exp()
        before = -scratch
        return before, scratch.copy_(y) * x

    check(fused(define), eager, _two_matrices(device))


def test_copy_to_is_seen_through_the_same_tensor_passed_twice(device, check, fused):
    """When two arguments are one tensor, a copy into one is seen by later reads of the other."""

    def define(fd, a, b):
        fd.add_output(fd.ops.neg(b))
        fd.ops.copy_to(a, fd.ops.exp(a))
        fd.add_output(fd.ops.neg(b))

    def eager(a, b):
        before = -b
        a.exp_()
        return before, -b

    run = fused(define)
    check(run, eager, _two_matrices(device))
    check(run, eager, lambda: [torch.randn(9, 14, device=device)] * 2)


def test_updates_do_not_disturb_the_order_of_outputs(device, check, fused):
    """Updates declared between outputs are dropped and the outputs keep their order."""

    def define(fd, a, b):
        fd.add_output(fd.ops.add(a, b))
        fd.add_output(fd.ops.neg(a), alias_input=a)
        fd.add_output(fd.ops.sub(a, b))
        fd.add_output(fd.ops.abs(b), alias_input=b)
        fd.add_output(fd.ops.mul(a, b))

    def eager(a, b):
        outs = a + b, a - b, a * b
        a.neg_()
        b.abs_()
        return outs

    check(fused(define), eager, _two_matrices(device))


def test_input_as_output_and_repeated_output(device, check, fused):
    """An input may be returned unchanged, and one value may be returned twice."""

    def define(fd, a, b):
        total = fd.ops.add(a, b)
        for out in (total, a, total):
            fd.add_output(out)

    check(fused(define), lambda a, b: (a + b, a, a + b), _two_matrices(device))


# Batch-norm running statistics


@pytest.mark.parametrize("style", ["alias_input", "copy_to"])
def test_batch_norm_updates_running_statistics(device, check, fused, style):
    """Running mean and unbiased running variance advance exactly once per call."""
    shape, momentum, eps = (6, 5, 7), 0.25, 1e-5
    count = shape[0] * shape[2]

    def define(fd, x, running_mean, running_var):
        ops, const = fd.ops, fd.define_scalar
        var, mean = ops.var_mean(x, [0, 2], correction=0)
        unbiased = ops.mul(var, const(count / (count - 1)))
        for running, fresh in ((running_mean, mean), (running_var, unbiased)):
            value = ops.add(ops.mul(running, const(1 - momentum)), ops.mul(fresh, const(momentum)))
            if style == "copy_to":
                ops.copy_to(running, value)
            else:
                fd.add_output(value, alias_input=running)
        centred = ops.sub(x, ops.broadcast(mean, [True, False, True]))
        scale = ops.broadcast(ops.rsqrt(ops.add(var, const(eps))), [True, False, True])
        fd.add_output(ops.mul(centred, scale))

    def eager(x, running_mean, running_var):
        return F.batch_norm(x, running_mean, running_var, training=True, momentum=momentum, eps=eps)

    def three_steps(step):
        return lambda xs, *stats: [out for x in xs for out in step(x, *stats)]

    def make():
        xs = torch.randn(3, *shape, device=device) * 2 + 1
        return xs, torch.randn(5, device=device), torch.rand(5, device=device) + 0.5

    check(three_steps(fused(define)), three_steps(lambda *args: [eager(*args)]), make)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels_last", [True, False])
def test_batch_norm_op(device, check, fused, training, channels_last):
    def define(fd, x, weight, bias, mean, var):
        mean = fd.ops.cast(mean, DataType.Float)
        fd.add_output(fd.ops.batch_norm(x, weight, bias, mean, var, 0.25, 1e-3, training, channels_last)[0])

    def eager(x, weight, bias, mean, var):
        dim = 2 if channels_last else 1
        return F.batch_norm(x.movedim(dim, 1), mean, var, weight, bias, training, 0.25, 1e-3).movedim(1, dim)

    def make():
        return torch.randn(6, 5, 5, device=device), *[torch.rand(5, device=device) + 1 for _ in range(4)]

    check(fused(define), eager, make)


# Views and results of updated memory


def test_aliased_value_comes_back_on_the_input_and_views_keep_the_old_values(device, fused):
    def define(fd, x):
        new = x + 1
        fd.add_output(new)
        fd.add_output(new, alias_input=x)
        for result in (new, x, fd.ops.permute(x, [1, 0])):
            fd.add_output(result)

    x = torch.zeros(3, 4, device=device)
    *updated, old = fused(define)(x)
    assert [y.data_ptr() for y in updated] == [x.data_ptr()] * 3
    assert (x == 1).all() and not old.any()


def test_a_view_of_an_input_whose_range_meets_an_updated_one_is_a_copy(device, fused):
    def define(fd, x, y):
        fd.add_output(y + 1, alias_input=y)
        fd.add_output(fd.ops.slice(x, [4], [6]))

    memory = torch.arange(6.0, device=device)
    [tail] = fused(define)(memory, memory[:2])
    memory[4:] = -1
    assert memory.tolist() == [1, 2, 2, 3, -1, -1] and tail.tolist() == [4, 5]


def test_copy_to_a_view_broadcasts_converts_and_reads_an_overlapping_source_first(device, check, fused):
    def define(fd, x, row):
        fd.ops.copy_to(fd.ops.slice(x, [1, 0], [9, 14]), fd.ops.slice(x, [0, 0], [8, 14]))
        fd.ops.copy_to(fd.ops.strided_slice(x, [0, 0], [9, 14], [4, 1]), row)
        fd.add_output(-x)

    def eager(x, row):
        x[1:] = x[:-1].clone()
        x[::4] = row
        return -x

    check(fused(define), eager, lambda: (torch.randn(9, 14, device=device), torch.arange(14, device=device)))
