"""Emits the staging of transposed operands: they are read along their fastest axis into shared memory."""

from fusionfe.executor.emit.values import Values
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.space import Form, Frame
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import Axis, at
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import exact_quotient


def _run_frame(geometry: Geometry, load: Load, rows: int) -> Frame:
    """A frame whose lanes go down a column, as wide as the load allows."""
    space = geometry.space
    width = min(VECTOR_BYTES // load.dtype.itemsize, 8)
    while True:
        runs = exact_quotient(space.element.extent, width)
        if runs is not None and rows % width == 0:
            lane = Axis(width, "k")
            frame = Frame(
                space, at(Axis(space.group.extent, "c")), at(Axis(runs, "r")) * width + at(lane), lane
            )
            if width == 1 or frame.form(load) == Form.ALIGNED:
                return frame
        width //= 2


def stage_tiles(geometry: Geometry, outer: Values) -> dict[Expr, str]:
    """Returns code for the pack that item `i` takes from each tile."""
    text, plan, space = outer.text, geometry.plan, geometry.space
    rows, columns = plan.along * int(geometry.items), plan.across * plan.vector
    index = text.index_type
    text.headers.add("tile.cuh")
    packs: dict[Expr, str] = {}
    for load in space.transposed:
        scope = outer.inner(_run_frame(geometry, load, rows))
        down, element = scope.frame.width, text.stored_type(load.dtype)
        runs, count = rows // down, -(-rows // down * columns // geometry.threads)
        tile, loaded = text.fresh("tile"), text.fresh("x")
        memory = text.shared(
            f"Pack<{element}, {plan.vector}>", f"{tile}_packs", rows * columns * load.dtype.itemsize
        )
        text.line(f"const Tile<{element}, {plan.across}, {plan.vector}, {down}> {tile}{{{memory}}};")
        text.line(f"Pack<{element}, {down}> {loaded}[{count}];")
        fetch = f"{loaded}[n] = {scope.load_pack(load)};"
        put = f"{tile}.put(p % {runs} * {down}, p / {runs}, {loaded}[n]);"
        limits = f"c < {text.size(space.group.extent)} && r < {text.size(space.element.extent // down)}"
        for statement in (fetch, put):
            with text.block(f"UNROLL for (int n = 0; n < {count}; n++)"):
                text.line(f"const u32 p = n * {geometry.threads} + threadIdx.x;")
                text.line(f"const {index} c = tile * {columns} + p / {runs}, r = part * {runs} + p % {runs};")
                text.line(f"if (p < {runs * columns} && {limits}) {statement}")
        packs[load] = f"{tile}.at(t + i * {plan.along}, threadIdx.x % {plan.across})"
    text.line("__syncthreads();")
    return packs
