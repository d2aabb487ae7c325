"""fusionfe as nvFuser's third generation."""

from fusionfe import DataType, compute_tensor_descriptor
from fusionfe.compat import benchmark_utils, modules, pytorch_utils
from fusionfe.compat import version as _version
from fusionfe.compat.definition import compute_contiguity
from fusionfe.compat.direct import (
    FusionDefinition,
    FusionGuard,
    LRUCache,
    LruFusionCache,
    TensorView,
    define_scalar,
    define_tensor,
    get_val_tolerances,
    open_ops,
    translate_fusion,
    validate_with_auto_inferred_outputs,
)
from fusionfe.compat.fusion import Fusion, FusionExecutorCache
from fusionfe.compat.profiling import (
    FusionProfile,
    KernelProfile,
    PythonProfiler,
    get_fusion_profile,
    reset_profiler,
)
from fusionfe.compat.version import __version__, version
from fusionfe.records.handles import Val

__all__ = [
    "DataType",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "KernelProfile",
    "LRUCache",
    "LruFusionCache",
    "PythonProfiler",
    "TensorView",
    "Val",
    "__version__",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "get_fusion_profile",
    "get_val_tolerances",
    "ops",
    "reset_profiler",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
    "version",
]
__path__: list[str] = []

ops = modules.add_submodule(f"{__name__}.ops", open_ops)
modules.add_submodule(f"{__name__}.pytorch_utils", pytorch_utils)
modules.add_submodule(f"{__name__}.benchmark_utils", benchmark_utils)
modules.add_submodule(f"{__name__}.nvfuser_direct_version", _version)
modules.add_missing(__name__, modules.SCHEDULING, modules.SCHEDULING_CLASSES, "schedule")
modules.add_missing(__name__, modules.MULTI_GPU, "CommunicatorBackend execute_with_dtensors", "multidevice")
modules.add_missing(__name__, modules.CUTLASS, "", "nvf_cutlass")
modules.add_missing(
    __name__,
    modules.INTROSPECTION,
    "BroadcastOp Expr IdMappingMode IterDomain Merge ReshapeOp Split SqueezeOp Statement TensorDomain",
    "idm",
)
modules.add_submodule(f"{__name__}._C_DIRECT", **{k: v for k, v in globals().items() if k[0] != "_"})
