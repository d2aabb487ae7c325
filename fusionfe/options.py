"""Everything besides a program and its inputs that decides what is compiled."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionfe.target import Target

__all__ = ["Options"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The user's settings, for `execute`, `explain`, `benchmark` and `differentiable`.

    The same names are keys of `torch.compile(options=)` and of the prims executor's `executor_parameters`.
    """

    autotune: bool = False
    """The first call times other schedules for each large kernel. The disk cache keeps the fastest."""

    batch_invariant: bool = False
    """In generated kernels, a row's result has the same bits whatever its place and the batch's size."""

    fused_products: bool = True
    """On sm_90, a large 16-bit product joins the work after it where that beats cuBLAS."""

    shared_gpu: bool | None = None
    """No kernel needs the whole GPU at once, so none waits for another stream's kernels, such as NCCL's.

    None means on when the default process group has more than one rank.
    """

    def __post_init__(self) -> None:
        for name in ("autotune", "batch_invariant", "fused_products"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.shared_gpu not in (True, False, None):
            raise TypeError(f"shared_gpu must be True, False or None, got {self.shared_gpu!r}")


@dataclass(frozen=True, kw_only=True)
class CompilerOptions(Options):
    """What is passed down through the stages. Tests and the tuning sweep set the fields that users cannot."""

    deterministic: bool = False  # as `torch.use_deterministic_algorithms` has set it
    dependent_launches: bool = False  # Short kernels start before those ahead of them have ended.
    planned_for: Target | None = None  # in place of the GPU that runs the kernels
    verify: bool = field(default_factory=lambda: os.environ.get("FUSIONFE_VERIFY") == "1")
    prices_products: bool = True  # Without it, each large product that can be generated is.
    force: Callable[[Any, Any], Any] | None = None
    """Gets a nest and its default schedule, and gives the schedule to use, or None for the default."""

    launch_bytes: int = 8 << 20  # A launch costs about as much time as moving this.
    shortest_row: int = 16  # that is reduced on its own on the way to a total over many rows
    fewest_horizontal: int = 3  # Nests that share a launch are not compiled in parallel, nor reused.
    smallest_donation: int = 64 << 20  # bytes; the kernel then outlasts the host's check
    literal_shapes: int = 3  # So many shapes of a program get kernels with literal sizes.
    int_limit: int = 2**31 - 2**27  # Indices from here on have 64 bits. Idle threads count past the end.
    # CUDA's limits for one launch. Before version 12.1, parameters had 4096 bytes.
    most_blocks: int = 2**31 - 1
    most_parameter_bytes: int = 32764

    @property
    def target(self) -> Target:
        assert self.planned_for is not None, "these options have not been resolved"
        return self.planned_for

    def resolved(self, target: Target) -> CompilerOptions:
        """With nothing left open, for a call that would run on `target` now."""
        shared = has_peers() if self.shared_gpu is None else self.shared_gpu
        deterministic = (
            self.deterministic or self.batch_invariant or torch.are_deterministic_algorithms_enabled()
        )
        return dataclasses.replace(
            self, shared_gpu=shared, deterministic=deterministic, planned_for=self.planned_for or target
        )


DEFAULT = CompilerOptions()
NAMES = tuple(setting.name for setting in dataclasses.fields(Options))


def has_peers() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def compiler_options(options: Options | Mapping[str, Any] | None) -> CompilerOptions:
    if options is None:
        return DEFAULT
    if isinstance(options, CompilerOptions):
        return options
    if isinstance(options, Mapping):
        if unknown := [key for key in options if key not in NAMES]:
            raise TypeError(f"unknown option {unknown[0]!r}: expected one of {', '.join(map(repr, NAMES))}")
        return dataclasses.replace(DEFAULT, **options)
    if not isinstance(options, Options):
        raise TypeError(f"options must be a fusionfe.Options, got {type(options).__name__}")
    return dataclasses.replace(DEFAULT, **{name: getattr(options, name) for name in NAMES})


def options_among(settings: Mapping[str, Any] | None) -> CompilerOptions:
    """From a dict that may also have keys which are meant for Inductor or nvFuser."""
    return compiler_options({key: value for key, value in (settings or {}).items() if key in NAMES})


def as_pairs(options: Options | Mapping[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    """The settings that differ from the defaults, as constants for a traced graph. Dynamo traces this."""
    if options is None:
        return ()
    if not isinstance(options, Options):
        return tuple(options.items())
    return tuple(
        (name, getattr(options, name)) for name in NAMES if getattr(options, name) != getattr(DEFAULT, name)
    )
