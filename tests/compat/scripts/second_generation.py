"""A softmax as it was written for the standalone `nvfuser` package."""

import torch
from nvfuser import FusionCache, FusionDefinition, compute_contiguity
from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

x = torch.randn(5, 40, device="cuda" if torch.cuda.is_available() else "cpu")


class Softmax(FusionDefinition):
    def definition(self):
        contiguity = compute_contiguity(x.size(), x.stride())
        t0 = self.define_tensor([-1, -1], contiguity, dtype=torch_dtype_to_nvfuser_dtype(x.dtype))
        scaled = t0 * self.define_scalar(0.5)
        shape = self.define_vector([t0.shape().at(0), 1])
        top = self.ops.broadcast_in_dim(self.ops.max(scaled, axes=[1]), shape, [0])
        exp = self.ops.exp(scaled - top)
        self.add_output(exp / self.ops.sum(exp, axis=1, keepdim=True), stride_order=[0, 1])


for _ in range(2):
    (out,) = Softmax().execute([x])
torch.testing.assert_close(out, (x * 0.5).softmax(1))
assert out.stride() == (1, 5)
print("fusions:", FusionCache.get().num_fusions())
