"""What `NVFUSER_DUMP` asks for. Values that name a part of nvFuser that fusionfe lacks are ignored."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusionfe.compat.fusion import kernel_source
from fusionfe.executor.runtime import compile_cubin
from fusionfe.executor.runtime.nvrtc import compile_ptx
from fusionfe.explain import Report

_VARIABLES = ("NVFUSER_DUMP", "PYTORCH_NVFUSER_DUMP")


def requested(*variables: str) -> frozenset[str]:
    """The entries of comma-separated lists, without their arguments in parentheses."""
    text = ",".join([os.environ.get(variable, "") for variable in variables or _VARIABLES])
    if not text.strip(","):  # Each new definition asks.
        return frozenset()
    return frozenset(re.sub(r"\(.*?\)", "", text).replace(",", " ").split())


def dump(wanted: frozenset[str], definition: str, report: Report) -> Iterator[str]:
    if wanted & {"python_definition", "fusion_ir_math"}:
        yield definition
    if wanted & {"fusion_ir", "segmented_fusion", "scheduler_params", "launch_param"}:
        yield str(report)
    if wanted & {"cuda_kernel", "cuda_full"}:
        yield kernel_source(report, with_headers="cuda_full" in wanted)
    if "cuda_to_file" in wanted and report.kernels:
        source = kernel_source(report, with_headers=True)
        path = Path(f"__tmp_kernel_{hashlib.sha256(source.encode()).hexdigest()[:12]}.cu")
        path.write_text(source, encoding="utf-8")
        yield f"wrote {path}"
    for kernel in report.kernels:
        if "ptx" in wanted:
            yield compile_ptx(kernel.source, kernel.arch)
        if "sass" in wanted:
            yield _disassemble(compile_cubin(kernel.source, kernel.arch).image)


def _disassemble(cubin: bytes) -> str:
    tool = shutil.which("nvdisasm")
    if tool is None:
        return "NVFUSER_DUMP=sass needs the CUDA toolkit's nvdisasm on the PATH"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([tool, "--print-code", path], capture_output=True, text=True, check=False)
    return done.stdout or done.stderr
