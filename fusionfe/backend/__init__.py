"""The `torch.compile` backend. This module only makes its name known, and must stay cheap to import."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fusionfe import torch_private

__all__: list[str] = []


def _offer(registry: ModuleType) -> None:
    torch_private.offer_backend(registry, "fusionfe", "fusionfe.backend.compiler:compile_graph")


class _OfferOnImport:
    """Waits for Dynamo's registry to be imported, which takes a second or more, and then removes itself."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != torch_private.BACKEND_REGISTRY:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_offer(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                _offer(module)

        spec.loader.exec_module = load_and_offer
        return spec


def register() -> None:
    """Makes `backend="fusionfe"` work also where the package's entry point is not installed."""
    if registry := sys.modules.get(torch_private.BACKEND_REGISTRY):
        _offer(registry)
    else:
        sys.meta_path.insert(0, _OfferOnImport())
