"""fusionfe as nvFuser's second generation, and in `_C` as its first."""

from fusionfe import DataType, compute_tensor_descriptor
from fusionfe.compat import benchmark_utils, modules, normalization, pytorch_utils
from fusionfe.compat import version as _version
from fusionfe.compat.definition import compute_contiguity
from fusionfe.compat.fusion_cache import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from fusionfe.compat.legacy import Fusion, FusionDefinition, compute_first_contiguity
from fusionfe.compat.legacy_ops import Scalar, Tensor, Vector
from fusionfe.compat.version import __version__, version

__all__ = [
    "DataType",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "Vector",
    "__version__",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "serialize",
    "version",
]
__path__: list[str] = []

modules.add_submodule(f"{__name__}.pytorch_utils", pytorch_utils)
modules.add_submodule(f"{__name__}.benchmark_utils", benchmark_utils)
modules.add_submodule(f"{__name__}.nvfuser_version", _version)
modules.add_submodule(f"{__name__}.contrib")
modules.add_submodule(
    f"{__name__}.contrib.nn", **{n: getattr(normalization, n) for n in normalization.__all__}
)
modules.add_submodule(f"{__name__}.contrib.nn.normalization", normalization)
_shared = {name: globals()[name] for name in __all__}
modules.add_submodule(f"{__name__}._C", **_shared | {"compute_contiguity": compute_first_contiguity})
for _package in (__name__, f"{__name__}._C"):
    modules.add_missing(_package, modules.SCHEDULING, modules.SCHEDULING_CLASSES)
    modules.add_missing(_package, modules.MULTI_GPU, "Communicator CommunicatorBackend DeviceMesh")
