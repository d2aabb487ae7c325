"""Each kind of schedule on more than 2^31 elements. A small tensor is repeated, and is the oracle."""

import pytest
import torch

from tests.executor import test_schedules as cases
from tests.executor.test_schedules import BF16, rand, recorded

# Words of the schedule, a definition, and small inputs. Those with as many rows as the first are repeated.
CASES = [
    ("Element-wise", cases.scale_and_shift, lambda: [rand(7, 328), rand(328), rand(7, 1)]),
    ("peeled", cases.scale_and_shift, lambda: [rand(7, 2051), rand(2051), rand(7, 1)]),
    ("Column stripes", cases.scale_and_shift, lambda: [rand(75, 40), torch.rand(40), torch.rand(40)]),
    ("transpose", cases.add_transposed, lambda: [rand(3, 72, 88), rand(3, 88, 72)]),
    ("in registers", cases.softmax, lambda: [rand(37, 72)]),
    ("peeled", cases.layer_norm, lambda: [rand(5, 4099), rand(4099)]),
    ("in shared", cases.softmax, lambda: [rand(3, 100_000)]),
    ("the grid", cases.softmax, lambda: [rand(3, 3_000_000)]),
    ("streamed", cases.sum_and_argmax(1), lambda: [rand(3, 9001)]),
    ("Column stripes", cases.sum_and_argmax(0), lambda: [rand(301, 88)]),
    ("Rows", cases.batch_norm, lambda: cases.norm_inputs(9, 3, 96, 96)),
    ("Column stripes", cases.batch_norm, lambda: cases.norm_inputs(9, 64, 9, 9, channels_last=True)),
    ("Rows and columns", cases.norm_backward, lambda: cases.backward_inputs(37, 488)),
]


def repeated(x, times):
    """Along the first dim, in the same memory format."""
    whole = torch.empty_strided((times, *x.shape), (x.numel(), *x.stride()), dtype=x.dtype, device=x.device)
    return whole.copy_(x).flatten(0, 1)


def check_repeated(words, define, small, device):
    rows, times = len(small[0]), 2**31 // small[0].numel() + 2 if device == "cuda" else 2
    large = [repeated(x.to(device), times) if len(x) == rows else x.to(device, copy=True) for x in small]
    fd = recorded(define, large)
    assert device != "cuda" or words in fd.explain(large, "h100").kernels[0].plan
    for got, want in zip(fd.execute(large), fd.execute(small, backend="reference"), strict=True):
        if len(want) == rows:
            got = got.unflatten(0, (times, rows))[[0, times // 2, times - 1]]
        elif want.is_floating_point():
            got = got / times  # a sum over the rows
        tolerance = 2**-6 if want.dtype == BF16 else 2e-3
        torch.testing.assert_close(got.cpu(), want.expand_as(got), rtol=tolerance, atol=tolerance, msg=words)


def test_more_elements_than_an_int_counts(backend, device):
    """One test, so that parallel workers do not each hold 13 GB. Without a GPU, the tensors stay small."""
    if backend == "emulator" or (device == "cuda" and torch.cuda.mem_get_info()[0] < 14 << 30):
        pytest.skip("needs 14 GB of GPU memory")
    for words, define, make in CASES:
        check_repeated(words, define, make(), device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_row_of_more_elements_than_an_int_counts():
    x = torch.zeros(2**31 + 1001, dtype=torch.int8, device="cuda")
    x[5], x[-7] = 1, 2
    total, place = recorded(
        lambda fd, x: [fd.add_output(op(x, [0])) for op in (fd.ops.sum, fd.ops.argmax)], [x]
    ).execute([x])
    assert (total.item(), place.item()) == (3, len(x) - 7)
