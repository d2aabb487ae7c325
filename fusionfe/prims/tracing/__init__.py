"""Traces a Python function for `make_traced`, with the tensors and objects that it reaches."""

from fusionfe.prims.tracing.trace import Trace, trace

__all__ = ["Trace", "trace"]
