"""How ATen ops and prims are written in the DSL. Each module adds its rules to one table."""

from fusionfe.fx.rules import (
    definitions,
    elementwise,
    factories,
    indexing,
    norms,
    ordering,
    pooling,
    reductions,
    scatters,
    views,
)
from fusionfe.fx.rules.table import Result, Rule, rule_for, ruled_ops

__all__ = [
    "Result",
    "Rule",
    "definitions",
    "elementwise",
    "factories",
    "indexing",
    "norms",
    "ordering",
    "pooling",
    "reductions",
    "rule_for",
    "ruled_ops",
    "scatters",
    "views",
]
