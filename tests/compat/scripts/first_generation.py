"""A layer norm as it was written in 2022, inside torch 1.13."""

import torch
from torch._C._nvfuser import DataType, Fusion, FusionCache, FusionDefinition

device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = torch.randn(4, 3, 8, device=device).half(), torch.randn(24, device=device)

fusion = Fusion()
with FusionDefinition(fusion) as fd:
    t0 = fd.define_tensor(3, DataType.Half)
    t1 = fd.define_tensor(symbolic_sizes=[-1], contiguous=[True], dtype=DataType.Float)
    rows = fd.ops.view(fd.ops.cast(t0, DataType.Float), [4, 3, 8], [4, 24])
    var, mean = fd.ops.var_mean(rows, axes=[1], correction=0, keepdim=True)
    normed = fd.ops.mul(fd.ops.sub(rows, mean), fd.ops.rsqrt(fd.ops.add(var, fd.define_constant(1e-5))))
    scale = fd.ops.broadcast_in_dim(t1, output_shape=[4, 24], broadcast_dims=[1])
    fd.add_output(fd.ops.mul(normed, scale))

(out,) = Fusion(fusion.id()).execute([x, weight])
torch.testing.assert_close(out, torch.nn.functional.layer_norm(x.float().view(4, 24), [24], weight))
print("fusions:", FusionCache.get().num_fusions())
