"""Draws that are a function of one saved number, so that a backward can repeat them."""

from typing import Any

import torch
from torch.fx import Node

from fusionfe.fx.editing import Before
from fusionfe.fx.rules import factories
from fusionfe.fx.traced import traced

aten = torch.ops.aten


def is_uniform_draw(node: Node) -> bool:
    """Of the kind that dropout makes, which `draw_from_seed` can replace."""
    return node.target in (aten.rand_like.default, aten.rand.default) and traced(node).dtype == torch.float32


def draw_from_seed(node: Any) -> Node:
    """Replaces a draw by a function of one random number, which is returned and is all that must be saved."""
    edit = Before(node)
    seed = edit.call(aten.rand.default, [], dtype=torch.float64, device=traced(node).device)
    sizes = node.args[0] if node.target is aten.rand.default else edit.sizes(node.args[0])
    values = edit.node(factories.rand_from_seed, (seed, sizes), traced(node))
    values.meta["drawn_by"] = node.target
    edit.replace_with(values)
    return seed


def drawn_by(node: Node) -> Any:
    """The node's op, before `draw_from_seed` replaced it."""
    return node.meta.get("drawn_by", node.target)


def is_seed(node: Node) -> bool:
    return any(user.target is factories.rand_from_seed and user.args[0] is node for user in node.users)
