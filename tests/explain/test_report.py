"""What reports say, and that their HTML is whole, harmless and of a readable size."""

import re
import sys
from collections import Counter
from html.parser import HTMLParser

import pytest
import torch

import fusionfe.prims
from fusionfe import DataType, FusionDefinition
from fusionfe.executor.runtime import compile_cubin
from fusionfe.explain import segments, words

ROWS, COLUMNS = 4096, 1024
MATRIX = ROWS * COLUMNS * 4
ATTACK = "<script>alert(1)</script>"


class Page(HTMLParser):
    """Fails on a tag that is not closed in order."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self._open = [], [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.texts += [data] * (self._open[-1:] != ["style"])

    def count(self, wanted):
        return sum(tag == wanted for tag, _ in self.tags)

    @property
    def text(self):
        return "".join(self.texts)


def meta(*shape):
    return torch.empty(shape, device="meta")


def explained(define, *inputs):
    with FusionDefinition() as fd:
        define(fd, *map(fd.from_pytorch, inputs))
    return fd.explain(inputs)


def mixed(fd, x, weight, peak):
    product = fd.ops.matmul(fd.ops.tanh(x), weight)
    centred = product - fd.ops.sum(product, [1], keepdim=True)
    fd.ops.exp(x)
    fd.ops.copy_to(peak, fd.ops.argmax(centred, [0]))
    fd.add_output(fd.ops.permute(centred, [1, 0]))
    fd.add_output(weight)


@pytest.fixture(scope="module")
def report():
    return explained(mixed, meta(ROWS, COLUMNS), meta(COLUMNS, COLUMNS), meta(COLUMNS))


def test_each_op_is_found_in_its_segment(report):
    assert [report.ops(n) for n in range(4)] == [["tanh"], ["matmul"], ["sum", "sub"], ["argmax", "copy_to"]]
    assert [segment.sources for segment in report.segments] == [(), (0,), (1,), (2,)]


def test_an_op_that_is_computed_twice_is_in_both_segments():
    def define(fd, x):
        fd.add_output(fd.ops.argmax(fd.ops.abs(x), [0]))
        fd.add_output(fd.ops.segment_set(fd.ops.max(fd.ops.abs(x), [1])))

    report = explained(define, meta(ROWS, COLUMNS))
    assert [report.ops(n).count("abs") for n in range(2)] == [2, 2]
    assert sorted(report.ops(n)[-1] == "segment_set" for n in range(2)) == [False, True]


def test_bytes_against_the_floor(report):
    weight, vector = COLUMNS * COLUMNS * 4, COLUMNS * 4
    assert report.floor_bytes == 2 * MATRIX + weight + vector
    assert [s.nbytes for s in report.segments] == [
        2 * MATRIX,
        2 * MATRIX + weight,
        2 * MATRIX,
        MATRIX + vector,
    ]
    assert sum(s.passed_bytes for s in report.segments) == report.nbytes - report.floor_bytes
    assert report.floor_us == pytest.approx(report.floor_bytes / 3.06e6)


def test_the_terminal_and_the_page_tell_the_same(report, tmp_path):
    report.save(tmp_path / "report.html")
    page, kernel = Page((tmp_path / "report.html").read_text("utf-8")), report.kernels[0]
    assert kernel.registers == compile_cubin(kernel.source, 90).registers
    for text in (repr(report), page.text):
        assert "3 kernels and 1 library call, planned for h100" in text
        assert kernel.plan in text and f"{kernel.registers} registers" in text
        assert all(reason in text for segment in report.segments for _, reason in segment.cuts)
    assert "Updated in place: input 2\nForwarded: output 1" in str(report)
    assert all(kernel.source in page.text for kernel in report.kernels)
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)


def test_the_picture_marks_writes_and_forwarding(report):
    pytest.importorskip("pygraphviz")
    page = Page(report._repr_html_())
    assert {"updated in place", "writes input 2", "input 1, forwarded", "tv4 f32[4096,1024]"} <= {*page.texts}
    boxes = [attributes["class"] for tag, attributes in page.tags if "transform" in attributes]
    assert boxes.count("free") == 2  # The view, and the op that nothing needs.
    assert {found for box in boxes for found in re.findall(r"hue\d", box)} == {f"hue{n}" for n in range(4)}


def test_displays_need_no_extra_and_no_nvrtc(monkeypatch, report):
    def missing(source, arch):
        raise RuntimeError("could not load NVRTC")

    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setitem(sys.modules, "pygments", None)
    monkeypatch.setattr(segments, "compile_cubin", missing)
    monkeypatch.setattr(segments, "_resources", segments._resources.__wrapped__)
    page = Page(report._repr_html_())
    assert "notebook extra" in page.text and report.kernels[0].source in page.text
    assert report.kernels[0].registers is None and " registers;" not in str(report)


def test_a_fusion_without_kernels():
    report = explained(lambda fd, x: fd.add_output(x), meta(4))
    assert str(report) == "Nothing to launch, planned for h100\nForwarded: output 0"
    assert "Nothing to launch" in Page(report._repr_html_()).text


def test_500_ops_are_drawn_segment_by_segment():
    pytest.importorskip("pygraphviz")

    def define(fd, x, weight):
        for _ in range(50):
            x = fd.ops.matmul(x, weight)
            for _ in range(9):
                x = fd.ops.tanh(x)
        fd.add_output(x)

    page = Page(explained(define, meta(64, 64), meta(64, 64))._repr_html_())
    assert page.count("svg") == 1 + 50
    assert page.count("pre") == 1 + 6  # All the kernels have one source, and there are six other stages.
    assert not any("open" in attributes for _, attributes in page.tags)


@pytest.mark.parametrize("highlighted", [True, False])
def test_names_stay_text(monkeypatch, highlighted):
    if not highlighted:
        monkeypatch.setitem(sys.modules, "pygments", None)
    source = (
        f"fd.add_output(*fd.ops.aten(op, [x], {{'approximate': {ATTACK!r}}}, [(torch.float32, [4], [1])]))"
    )
    with FusionDefinition() as fd:
        scope = {"fd": fd, "torch": torch, "op": torch.ops.aten.gelu.default, "x": fd.define_tensor([4])}
        exec(compile(source, "<script>.py", "exec"), scope)
    left = fusionfe.fx.report.LeftToAten(ATTACK, ATTACK, ATTACK)
    graph = fusionfe.prims.GraphReport(ATTACK, Counter([ATTACK]), (left,), ())
    for display in (fd, fd.explain([meta(4)]), fd.benchmark([meta(4)]), graph):
        assert Page(display._repr_html_()).count("script") == 0
    assert ATTACK in Page(fd._repr_html_()).text
    assert Page(graph._repr_html_()).text.count(ATTACK) == 5


def test_a_definition_displays_as_its_code_and_graph():
    pytest.importorskip("pygraphviz")
    with FusionDefinition() as fd:
        assert "pass" in Page(fd._repr_html_()).text
        x, scale = fd.define_tensor([-1, 8]), fd.define_scalar(DataType.Double)
        fd.add_output(x * scale / x.size(0), alias_input=x)
    page = Page(fd._repr_html_())
    assert repr(fd) in page.text
    assert {"tv0 f32[?,8]", "s0 f64", "alias output"} <= {*page.texts}


def test_a_traced_function_displays_its_kernels(monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    with fusionfe.prims.reports() as reports:
        assert "No graph" in Page(reports._repr_html_()).text
        fusionfe.prims.make_traced(lambda x: (x @ x).sin())(torch.ones(8, 8))
    ((report,),) = (graph.explain() for graph in reports)
    assert [report.ops(0), report.ops(1)] == [["aten.mm"], ["sin"]]
    text = Page(reports._repr_html_()).text
    assert "1 aten.mm" in text and report.kernels[0].source in text
    assert repr(reports) == str(reports[0])


def test_numbers_in_words():
    assert [words.size(n) for n in (0, 999, 999.6, 16_777_216, 3e15)] == [
        "0 B",
        "999 B",
        "1 kB",
        "16.8 MB",
        "3,000 TB",
    ]
    assert [words.duration(us) for us in (0.25, 88.04, 1500)] == ["250 ns", "88 µs", "1.5 ms"]
