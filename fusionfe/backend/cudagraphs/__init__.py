"""Runs a graph as CUDA graphs, with ordinary tensors for results. See docs/architecture.md."""

from fusionfe.backend.cudagraphs.section import with_cuda_graphs

__all__ = ["with_cuda_graphs"]
