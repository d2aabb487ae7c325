"""A step of SGD with momentum as it is written for `nvfuser_direct`."""

import torch
from nvfuser_direct import DataType, FusionDefinition, LruFusionCache, version

assert version() >= "0.2.34"
weight, velocity, grad = torch.randn(3, 6, 16, device="cuda" if torch.cuda.is_available() else "cpu")


@LruFusionCache()
def sgd():
    with FusionDefinition() as fd:
        w, v, g = map(fd.from_pytorch, (weight, velocity, grad))
        moved = fd.ops.add(fd.ops.mul(v, 0.9), g)
        fd.add_output(moved, alias_input=v)
        fd.add_output(fd.ops.sub(w, fd.ops.mul(moved, fd.define_scalar(DataType.Double))), alias_input=w)
        fd.add_output(fd.ops.sum(fd.ops.mul(g, g)))
    return fd


for _ in range(2):
    expected = weight - 0.1 * (velocity * 0.9 + grad)
    sgd().validate([weight, velocity, grad, 0.1], [grad.square().sum()])
    torch.testing.assert_close(weight, expected)
print("fusions:", sgd.num_fusions())
