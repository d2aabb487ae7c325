"""Dynamo runs this import when it first meets a definition, and from then on does not look into the call."""

import torch

from fusionfe import torch_private
from fusionfe.custom_op.calls import call_definition

__all__ = ["call_definition"]

torch.compiler.allow_in_graph(call_definition)
# Recording and compiling are plain Python, of which Dynamo would trace hundreds of frames for no graph.
torch_private.keep_dynamo_out_of(
    [f"fusionfe.{name}" for name in ("records", "executor", "ir", "reference", "explain")]
)
