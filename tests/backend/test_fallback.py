"""Nothing fails for lack of a rule, and the report says what was left to ATen."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fusionfe.fx.program import lower


def reasons(graphs):
    return {left.op: left.reason for graph in graphs for left in graph.left_to_aten}


def test_unknown_op_is_a_library_call_in_one_definition(device, compiled, check, graphs):
    def fn(x):
        return (x.abs() + 1).digamma().median(1).values * 2

    check(compiled(fn), fn, lambda: torch.randn(4, 9, device=device))
    (report,) = graphs
    assert len(report.definitions) == 1
    assert "inference graph: 3 ops fused, 2 left to ATen" in str(report)
    assert f'1 aten.digamma: there is no rule for it (File "{__file__}"' in str(report)


def test_other_complex_ops_run_between_definitions(device, compiled, check, graphs):
    def fn(x):
        pairs = torch.view_as_complex(x.sin())
        return torch.view_as_real(pairs * pairs.conj().cumsum(0)) + x

    check(compiled(fn), fn, lambda: torch.randn(6, 2, device=device))
    assert reasons(graphs)["aten.cumsum"] == "it uses torch.complex64"
    assert len(graphs[0].definitions) == 2


def test_data_dependent_sizes_and_numbers(device, compiled, check, graphs):
    def fn(x):
        positive = x[x.sin() > 0]
        return positive * 2, x * (x > 0).sum().item() + positive.sum()

    check(compiled(fn), fn, lambda: torch.randn(20, device=device))
    assert reasons(graphs)["aten.index"] == "a size depends on a tensor's contents"


def test_softmax_and_a_bool_that_depend_on_data(device, compiled, check):
    def fn(x):
        rows = x[x[:, 0] > 0]
        return rows.softmax(0), x + torch.sym_ite((x.sum() > 0).item(), 1, 2)

    run = compiled(fn)
    for shift in (0.5, -9):
        check(run, fn, lambda: torch.randn(6, 3, device=device) + shift)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch itself drops this check")
def test_check_of_a_data_dependent_size_runs(device, compiled):
    def fn(x, bound):
        count = x[x > bound].shape[0]
        torch._check(count == 3)
        return x * count

    run, x = compiled(fn), torch.arange(7.0, device=device)
    assert torch.equal(run(x, x[3].clone()), x * 3)
    with pytest.raises(RuntimeError, match="assertion failed"):
        run(x, x[4].clone())


def test_op_without_tensors_waits_for_earlier_work(device):
    """As an event that is recorded on a stream must."""
    x, seen = torch.zeros(3, device=device), []

    @torch.library.custom_op("fusionfe_test::look", mutates_args=[])
    def look(tag: int) -> None:
        seen.append(x.tolist())

    graph = make_fx(lambda t: t.copy_(t + 1), tracing_mode="fake")(x)
    with graph.graph.inserting_before(graph.graph.output_node()):
        graph.graph.call_function(torch.fx.node.has_side_effect(torch.ops.fusionfe_test.look.default), (0,))
    lower(graph, "inference")([x])
    assert seen == [[1, 1, 1]]


def test_control_flow(device, compiled, check):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), [x * 2]) + 1

    run = compiled(fn)
    for shift in (-3, 3):
        check(run, fn, lambda: torch.randn(5, device=device) + shift)


def test_custom_op_that_writes(device, compiled, check):
    @torch.library.custom_op("fusionfe_test::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def fn(x):
        before = x + 1
        double_(x[1:])
        return before * x

    check(compiled(fn), fn, lambda: torch.randn(5, device=device))


def test_result_with_gaps_keeps_its_strides(device, compiled):
    def fn(x):
        return torch.empty_strided((3, 4), (10, 2), device=x.device).copy_(x.sin())

    x = torch.randn(3, 4, device=device)
    torch.testing.assert_close(compiled(fn)(x), fn(x), check_stride=True)


def test_cpu_tensors_beside_the_device(device, compiled, check):
    def fn(x, scale, counts):
        counts += 1
        return x * (scale * 2) + counts.to(x.device)

    check(compiled(fn), fn, lambda: (torch.randn(5, device=device), torch.tensor(1.5), torch.arange(5)))


def test_disjoint_parts_of_one_buffer_are_not_traced_again(device, compiled, check, graphs):
    def fn(a, b):
        a += b

    run = compiled(fn)
    for rows in [(0, 1), (2, 1), (1, 3)]:
        check(run, fn, lambda: [buffer[row] for buffer in [torch.randn(4, 8, device=device)] for row in rows])
    assert len(graphs) == 1


def test_overlap_that_moves(device, compiled, check, graphs):
    def fn(a, b):
        a.mul_(2)
        return a + b

    run = compiled(fn)
    for start in (2, 9, 3, 2, 3):
        check(
            run,
            fn,
            lambda: [base[i : i + 8] for base in [torch.randn(20, device=device)] for i in (0, start)],
        )
    assert len(graphs) == 3


def test_strict_names_the_op_and_the_line(compiled):
    with pytest.raises(Exception, match=r'aten.digamma: there is no rule for it \(File ".*test_fallback.py"'):
        compiled(lambda x: x.digamma() + 1, options={"strict": True})(torch.ones(3))


@pytest.mark.parametrize("setting", [{"options": {"fast": True}}, {"mode": "fast"}], ids=str)
def test_unknown_setting(compiled, setting):
    with pytest.raises(Exception, match=r"unknown (option|mode) 'fast'"):
        compiled(lambda x: x + 1, **setting)(torch.ones(3))


@pytest.mark.parametrize(
    "setting", [{"options": {"triton.cudagraphs": True}}, {"mode": "max-autotune"}], ids=str
)
def test_settings_of_inductor_are_accepted(compiled, setting):
    assert compiled(lambda x: x + 1, **setting)(torch.ones(1)) == 2


@pytest.mark.parametrize("is_global", [False, True])
def test_fallback_random_draws_as_eager(device, compiled, is_global):
    def fn(x):
        return F.dropout(x.sin(), 0.4) * torch.randn_like(x) + torch.empty_like(x).exponential_()

    x, results = torch.randn(40, device=device, requires_grad=True), []
    with torch._inductor.config.patch(fallback_random=is_global):
        for run in (fn, compiled(fn, options=None if is_global else {"fallback_random": True})):
            torch.manual_seed(3)
            results.append([y := run(x), *torch.autograd.grad(y.sum(), x)])
    torch.testing.assert_close(*results)


def test_import_offers_the_backend_without_loading_dynamo():
    script = """
import sys, torch, fusionfe
assert not {"torch._dynamo", "sympy", "fusionfe.prims"} & set(sys.modules)
import importlib.metadata
importlib.metadata.entry_points = lambda **_: importlib.metadata.EntryPoints()  # as if not installed
assert torch.compile(lambda x: x + 1, backend="fusionfe")(torch.ones(1)) == 2
assert "fusionfe.backend.compiler" in sys.modules
assert not any("fusionfe.backend" in type(finder).__module__ for finder in sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_the_report_names_what_costs_most(compiled, graphs):
    def fn(x, small, w):
        x = (x @ small).digamma()
        for _ in range(2):
            x = x @ w
        return x

    compiled(fn)(torch.randn(512, 8), torch.randn(8, 1024), torch.randn(1024, 1024))
    first, *others = graphs[0].costliest()
    assert first.op == "aten.mm" and first.line.endswith(f"line {fn.__code__.co_firstlineno + 3}, in fn")
    assert first.microseconds == pytest.approx(2 * (2 * 512 * 1024 * 1024) / 50e6) and len(others) == 2
    assert str(graphs[0]).count("costs most: aten.mm: at least 43 µs, 91% of ATen's") == 1
    assert "costs most" in graphs[0].content()


@pytest.mark.filterwarnings("ignore:fusionfe runs this graph in eager")
def test_the_report_names_each_graph_that_runs_in_eager(graphs):
    @torch.library.custom_op("fallback::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    scaled.register_fake(torch.empty_like)
    scaled.register_autograd(lambda ctx, gradient: gradient * 2 if gradient.equal(gradient) else gradient)
    torch.compiler.reset()
    torch.compile(lambda x: x.unfold(0, 2, 2).add_(1), backend="fusionfe")(torch.ones(4))
    torch.compile(lambda x: scaled(x), backend="fusionfe")(torch.ones(4, requires_grad=True))
    first, second = (str(graph) for graph in graphs if graph.kind == "eager")
    assert first.startswith("a graph runs in eager: torch's tracing would get") and __file__ in first
    assert "cannot trace it or its backward" in second and "aten.equal" in second
