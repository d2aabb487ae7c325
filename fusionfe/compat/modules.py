"""Submodules under nvFuser's names, and stand-ins for the parts of it that fusionfe does not have."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

SCHEDULING = "manual scheduling"
INTROSPECTION = "introspection of nvFuser's IR"
MULTI_GPU = "multi-GPU execution"
CUTLASS = "CUTLASS and narrow-precision products"

SCHEDULING_CLASSES = """CacheOp CircularBufferOptions ClusterDims CompileParams GemmTile HeuristicParams
    KernelExecutor LaunchParams LoadStoreOpType MatMulTileOptions MatmulBufferingLoopLevel
    MatmulCircularBufferingStrategy MatmulParams MatmulTileRasterizationOrder MatmulTilingStrategy MemoryType
    MmaMacro MmaMacroArch MmaMacroEncode ParallelType PointwiseParams ReductionParams SchedulerType
    SupportedVectorization"""


def new_module(name: str, /, **attributes: Any) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(attributes)
    return module


def add_submodule(name: str, source: ModuleType | None = None, /, **attributes: Any) -> ModuleType:
    """Makes `name` importable: as `source`, or as a new module. Its parent must be imported."""
    module = source or new_module(name, **attributes)
    parent, _, child = name.rpartition(".")
    sys.modules[name] = module
    setattr(sys.modules[parent], child, module)
    return module


def refusal(name: str, feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"fusionfe does not support {feature}, which {name} is part of")

    return refuse


class _Missing(type):
    """Imports, annotations and tables of enum members work. Only a call raises."""

    _feature: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = missing(f"{cls.__name__}.{name}", cls._feature)
        setattr(cls, name, member)
        return member

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refusal(cls.__name__, cls._feature)()


def missing(name: str, feature: str) -> Any:
    return _Missing(name, (), {"_feature": feature})


def add_missing(package: str, feature: str, names: str, modules: str = "") -> None:
    """Gives `package` stand-ins for these classes and functions, and for these submodules."""
    vars(sys.modules[package]).update({name: missing(name, feature) for name in names.split()})
    for name in modules.split():
        stand_in = missing(name, feature)
        add_submodule(f"{package}.{name}", __getattr__=lambda member, of=stand_in: getattr(of, member))
