"""Pieces of real models, written as Thunder writes them, agree with eager."""

import torch
import torch.nn.functional as F

from fusionfe import DataType

BF16 = torch.bfloat16


def test_dsl_rotary_backward_with_grouped_heads(device, check, fused):
    """Slices padded back together, summed over repeated heads and joined into one projection's gradient."""
    groups, repeats, length, width = 2, 3, 10, 12
    half = width // 2

    def define(fd, grad_q, grad_k, cos, sin):
        ops, heads = fd.ops, groups * repeats

        def unrotated(grad, count):
            shape = [1, count, length, width]
            c, s = (ops.cast(ops.broadcast_in_dim(t, shape, [0, 2, 3]), DataType.Float) for t in (cos, sin))
            turned = ops.mul(grad, s)
            low = ops.slice(turned, [0, 0, 0, 0], [1, count, length, half], [1, 1, 1, 1])
            high = ops.slice(turned, [0, 0, 0, half], shape, [1, 1, 1, 1])
            zero = fd.define_scalar(0.0)
            total = ops.add(ops.pad(ops.neg(low), [half, 0], zero), ops.pad(high, [0, half], zero))
            total = ops.permute(ops.add(total, ops.mul(grad, c)), [0, 2, 1, 3])
            return ops.reshape(total, [1, length, count * width])

        shared = ops.sum(
            ops.reshape(ops.cast(grad_k, DataType.Float), [1, groups, repeats, length, width]), [0, 2]
        )
        shared = ops.broadcast_in_dim(shared, [1, groups, length, width], [1, 2, 3])
        joined = ops.cat([unrotated(ops.cast(grad_q, DataType.Float), heads), unrotated(shared, groups)], -1)
        fd.add_output(ops.cast(joined, DataType.BFloat16))
        fd.add_output(ops.sum(joined, [0, 1]))

    def eager(grad_q, grad_k, cos, sin):
        def unrotated(grad):
            low, high = (grad * sin).chunk(2, -1)
            return (torch.cat([high, -low], -1) + grad * cos).transpose(1, 2).flatten(2)

        shared = grad_k.float().unflatten(1, (groups, repeats)).sum(2)
        joined = torch.cat([unrotated(grad_q.float()), unrotated(shared)], -1)
        return joined.to(BF16), joined.sum((0, 1))

    def make():
        grads = [
            torch.randn(1, length, groups * repeats, width, device=device).to(BF16).transpose(1, 2)
            for _ in range(2)
        ]
        return *grads, *[torch.randn(1, width, length, device=device).to(BF16).mT for _ in range(2)]

    check(fused(define, static_sizes=True), eager, make)


def test_dsl_single_columns_padded_then_reduced(device, check, fused):
    """Strided columns of width one are padded to pairs, permuted, merged and summed."""

    def define(fd, pairs, even, odd):
        woven = fd.ops.add(fd.ops.pad(even, [0, 1]), fd.ops.pad(fd.ops.neg(odd), [1, 0]))
        flat = fd.ops.reshape(fd.ops.permute(fd.ops.mul(woven, pairs), [1, 0, 2]), [70, 10])
        fd.add_output(flat)
        fd.add_output(fd.ops.sum(flat, [0]))

    def eager(pairs, even, odd):
        flat = (torch.cat([even, -odd], -1) * pairs).transpose(0, 1).reshape(70, 10)
        return flat, flat.sum(0)

    def make():
        wide = torch.randn(5, 70, 8, device=device)
        return wide[..., 2:4], wide[..., 5:6], wide[..., :1]

    check(fused(define, static_sizes=True), eager, make)


def test_dsl_cross_entropy_with_one_upcast_used_everywhere(device, check, fused):
    """Shifted labels, a gathered loss and the gradient all read one widened copy of the logits."""
    rows, classes = 9, 131

    def define(fd, logits, labels):
        ops = fd.ops

        def spread(t):
            return ops.broadcast_in_dim(t, [rows, classes], [0])

        wide = ops.reshape(ops.cast(logits, DataType.Float), [rows, classes])
        shifted = ops.slice(ops.pad(labels, [0, 1], fd.define_scalar(-100)), [0, 1], [1, rows + 1], [1, 1])
        shifted = ops.reshape(shifted, [rows])
        counted = ops.ne(shifted, fd.define_scalar(-100))
        safe = ops.where(counted, shifted, fd.define_scalar(0))
        peak = ops.max(wide, [1])
        total = ops.add(ops.log(ops.sum(ops.exp(ops.sub(wide, spread(peak))), [1])), peak)
        picked = ops.reshape(ops.take_along_axis(wide, ops.reshape(safe, [rows, 1]), 1), [rows])
        share = ops.cast(counted, DataType.Float)
        share = ops.div(share, ops.broadcast_in_dim(ops.sum(share, [0]), [rows], []))
        fd.add_output(ops.sum(ops.mul(ops.sub(total, picked), share), [0]))
        columns = ops.iota(fd.define_scalar(classes), fd.define_scalar(0), fd.define_scalar(1))
        hot = ops.cast(
            ops.eq(ops.broadcast_in_dim(columns, [rows, classes], [1]), spread(safe)), DataType.Float
        )
        grad = ops.mul(ops.sub(ops.exp(ops.sub(wide, spread(total))), hot), spread(share))
        fd.add_output(ops.cast(ops.reshape(grad, [1, rows, classes]), DataType.BFloat16))

    def eager(logits, labels):
        logits = logits.clone().requires_grad_()
        loss = F.cross_entropy(logits[0].float(), F.pad(labels, (0, 1), value=-100)[0, 1:])
        return loss.detach(), *torch.autograd.grad(loss, logits)

    def make():
        labels = torch.randint(classes, (1, rows), device=device)
        labels[0, 4] = -100
        return torch.randn(1, rows, classes, device=device).to(BF16), labels

    check(fused(define, static_sizes=True), eager, make)


def test_dsl_expert_router(device, check, fused):
    """Top-1 routing: counts by scatter, offsets by cumsum, and rows gathered in expert order."""

    def define(fd, scores, hidden):
        ops = fd.ops
        best, choice = ops.topk(scores, fd.define_scalar(1), -1)
        zeros = ops.full([13, 4], fd.define_scalar(0), DataType.Int32)
        counts = ops.sum(ops.scatter(zeros, choice, fd.define_scalar(1), 1), [0])
        fd.add_output(ops.cumsum(counts, 0))
        order = ops.argsort(ops.reshape(choice, [13]), 0, False, True)
        fd.add_output(ops.index_select(ops.mul(hidden, ops.sigmoid(best)), order, 0))

    def eager(scores, hidden):
        best, choice = scores.topk(1)
        counts = torch.bincount(choice[:, 0], minlength=4)
        return counts.cumsum(0), (hidden * best.sigmoid())[choice[:, 0].argsort(stable=True)]

    check(
        fused(define, static_sizes=True),
        eager,
        lambda: (torch.randn(13, 4, device=device), torch.randn(13, 8, device=device)),
    )
