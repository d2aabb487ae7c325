"""Batch normalisation, recorded as the ops it is made of."""

import functools

from fusionfe.records.arguments import atomic_call, flag
from fusionfe.records.dtypes import DataType
from fusionfe.records.handles import ScalarLike, Tensor
from fusionfe.records.ops.reductions import ReductionOps


class NormalizationOps(ReductionOps):
    @atomic_call
    def batch_norm(
        self,
        arg: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: ScalarLike,
        eps: ScalarLike,
        training: bool,
        channels_last: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the mean and the inverse standard deviation. The channels are dim 1, or the last.

        In training, the running statistics, which must be inputs or casts of inputs, are updated in place.
        An empty batch leaves them as they are.
        """
        recorder = self._recorder
        recorder.tensor(arg)
        momentum, eps = recorder.scalar(momentum, "momentum") * 1.0, recorder.scalar(eps, "eps") * 1.0
        if arg.ndim < 2:
            raise RuntimeError(f"the input needs a batch and a channel dim, got {arg.ndim} dims")
        if (running_mean is None) != (running_var is None):
            raise RuntimeError("running_mean and running_var must be given together")
        for x in (weight, bias, running_mean, running_var):
            if x is not None and recorder.tensor(x, "a weight, bias or running statistic") and x.ndim != 1:
                raise RuntimeError(f"weight, bias and running statistics must have one dim, got {x.ndim}")
        training = flag(training, "training")
        channel = arg.ndim - 1 if flag(channels_last, "channels_last") else 1
        others = [dim != channel for dim in range(arg.ndim)]
        dims = [dim for dim in range(arg.ndim) if dim != channel]

        if arg.type.dtype.itemsize < 4:
            arg = self.cast(arg, DataType.Float)
        if running_mean is not None and running_var is not None and not training:
            var, mean = running_var, running_mean
        else:
            var, mean = self.var_mean(arg, dims, correction=0)
        if running_mean is not None and running_var is not None and training:
            count = self.cast(functools.reduce(self.mul, map(arg.size, dims)), DataType.Double)
            for running, fresh in ((running_mean, mean), (running_var, var * (count / (count - 1)))):
                blended = running * (1 - momentum) + fresh * momentum
                recorder.update(recorder.uncast(running), self.where(count > 0, blended, running))

        invstd = self.rsqrt(var + eps)
        out = (arg - self.broadcast(mean, others)) * self.broadcast(invstd, others)
        if weight is not None:
            out = out * self.broadcast(weight, others)
        if bias is not None:
            out = out + self.broadcast(bias, others)
        return out, mean, invstd
