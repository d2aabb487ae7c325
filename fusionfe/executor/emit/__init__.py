"""From a nest and its plan to CUDA C++."""

from fusionfe.executor.emit.kernel import Launch, emit

__all__ = ["Launch", "emit"]
