"""The compile caches of a run, which are empty at its start."""

from pathlib import Path

# A compilation or call that takes longer than this hangs, and its process is ended.
PATIENCE_SECONDS = 120


def environment(folder: Path) -> dict[str, str]:
    """The variables that put every compiler's cache under `folder`."""
    return {
        "FUSIONFE_CACHE_DIR": str(folder / "fusionfe"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "CUDA_CACHE_PATH": str(folder / "cuda"),
    }
