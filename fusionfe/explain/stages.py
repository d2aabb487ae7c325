"""A program's text in each stage of the compiler."""

from fusionfe.executor.codegen.printing import format_function
from fusionfe.executor.executable import Executable, format_executable
from fusionfe.executor.schedule.printing import format_geometry
from fusionfe.ir.graph import Graph
from fusionfe.ir.printing import Names, format_graph, format_nest
from fusionfe.records.printing import format_program
from fusionfe.records.program import Program


def format_stages(program: Program, graph: Graph, executable: Executable) -> dict[str, str]:
    """A buffer has the same name in all of them, and an axis or a value in a nest and its schedule."""
    buffers, launches = Names(), executable.launches
    geometries = [(geometry, Names(buffers)) for launch in launches for geometry in launch.geometries]
    return {
        "records": format_program(program).rstrip(),
        "core graph": format_graph(graph, buffers),
        "loop nests": "\n\n".join(format_nest(geometry.nest, names) for geometry, names in geometries),
        "schedule": "\n\n".join(format_geometry(geometry, names) for geometry, names in geometries),
        "kernel IR": "\n\n".join(format_function(launch.function, buffers) for launch in launches),
        "CUDA": "\n".join(launch.kernel.source for launch in launches),
        "executable": format_executable(executable, buffers),
    }
