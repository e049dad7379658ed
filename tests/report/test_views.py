"""Reports as text, HTML, SVG and DOT."""

import importlib.util
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import cinnjax
from cinnjax.report import markup, words
from tests.report.programs import X, broken_loop, line_of, on_xla, two_groups
from tests.support import assert_close, run_natively

pytest.importorskip("pygraphviz")


class Page(HTMLParser):
    """The tags and the text that a browser would find."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(re.sub("<style>.*?</style>", "", html, count=1))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def report():
    return cinnjax.explain(two_groups, X)


def test_text(report):
    text, full = str(report), report.to_text(full=True)

    assert text.startswith("two_groups(x: f32[24,1200])") and text.isascii()
    assert "2 groups, 2 kernels" in text and f"top_k at programs.py:{line_of(two_groups, 'approx')}" in text
    assert max(map(len, text.splitlines())) <= words.WIDTH
    kernel = report.kernels[1]
    for listing in report.groups[1].stablehlo, kernel.loops, kernel.llvm, kernel.assembly:
        assert listing.rstrip() in full and listing.rstrip() not in text


def test_html_has_every_part_and_nothing_active(report):
    page = Page(report._repr_html_())

    assert {"svg", "details"} <= page.tags and page.tags.isdisjoint({"script", "link", "iframe"})
    assert report.refusals[0].advice in page.text
    for listing in str(report.groups[0].jaxpr), report.groups[0].stablehlo, report.kernels[0].loops:
        assert listing.rstrip() in page.text
    assert report.kernels[0].assembly.rstrip() in Page(report.to_html(full=True)).text


def test_source_lines_have_their_groups_colours(report):
    rows = re.findall("<tr.*?</tr>", report.to_html())
    tints = {
        text: next(row for row in rows if text in Page(row).text) for text in ("exp(", "max_k(", "tanh(")
    }

    assert markup.tint(markup.colour(0)) in tints["exp("]
    assert markup.tint(markup.colour(1)) in tints["tanh("]
    assert markup.tint(markup.GREY) in tints["max_k("] and "XLA" in tints["max_k("]


def test_the_graph_has_a_box_for_each_group_and_xla_between(report):
    import pygraphviz

    graph = pygraphviz.AGraph(string=report.to_dot())
    first, second = graph.subgraphs()
    (between,) = (node for node in graph if "approx_top_k" in node.attr["label"])

    assert "two_groups_0" in first.graph_attr["label"] and "two_groups_1" in second.graph_attr["label"]
    assert [node in first for node in graph.predecessors(between)] == [True]
    assert [node in second for node in graph.successors(between)] == [True]
    assert "dashed" in between.attr["style"]


def test_a_loops_body_is_drawn():
    assert {"inside scan", "broken_loop_0", "approx_top_k"} <= set(
        texts(cinnjax.explain(broken_loop, X).to_svg())
    )


def test_without_the_extra_only_the_picture_is_missing(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    page = Page(report._repr_html_())

    assert "svg" not in page.tags and "notebook extra" in page.text and "jnp.tanh(ordered * 3)" in page.text
    assert report.to_dot().startswith("digraph")
    with pytest.raises(ImportError, match="notebook extra"):
        report.to_svg()


def test_save(report, tmp_path):
    for suffix, start in ("html", "<!doctype"), ("svg", "<svg"), ("dot", "digraph"), ("txt", "two_groups("):
        report.save(tmp_path / f"report.{suffix}")
        assert (tmp_path / f"report.{suffix}").read_text().startswith(start)
    with pytest.raises(ValueError, match=r"\.html, \.svg"):
        report.save(tmp_path / "report.png")


@pytest.mark.parametrize(
    "name", ["<script>alert(1)</script>", 'a"b\'c onx="', "層_свёртка_ß", "\\N\\G&amp;[b]$x$}-->\\"]
)
def test_hostile_text_stays_text(name, tmp_path):
    path = tmp_path / "<b onx='層'>.py"
    path.write_text(
        f"import jax\ndef fn(x):\n    return jax.nn.softmax(x[{name!r}]).sort()  # {name}\n", "utf-8"
    )
    spec = importlib.util.spec_from_file_location("hostile", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    fn, argument = module.fn, {name: X}
    fn.__name__ = name

    report = cinnjax.explain(fn, argument)
    results = report, cinnjax.check(fn, argument), cinnjax.benchmark(fn, argument, seconds=0.01)

    for result in results:
        page = Page(result._repr_html_())
        assert name in page.text and name in str(result)
        assert page.tags.isdisjoint({"script", "b"}) and "onx" not in page.attributes
    assert f"# {name}" in Page(report.to_html()).text
    assert {f"{name}_0", f"{path.name}:3"} <= set(texts(report.to_svg()))
    assert results[1].ok and results[1].groups[0].calls == results[2].groups == 1


def test_control_characters_are_spelt_out():
    fn = lambda x: two_groups(x)
    fn.__name__ = "a\x1b[2J\x07b"
    report = cinnjax.explain(fn, X)

    assert r"a\x1b[2J\x07b_0" in texts(report.to_svg())
    assert "\x1b" not in str(report) + report.to_html()
    assert_close(run_natively(fn, X), two_groups(X), rtol=1e-5)


def test_a_large_program_has_a_small_report():
    def deep(x):
        for _ in range(420):
            x = x - x.mean(-1, keepdims=True)
            x = on_xla(jnp.tanh(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1)))
        return x

    report = cinnjax.explain(deep, X)
    html = report._repr_html_()

    assert report.operations > 5000 and len(report.groups) == 420
    assert len(html) < 1_000_000 and len(str(report).splitlines()) < 120
    assert "408 more groups" in html and "approx_top_k (420)" in html
    assert report.to_dot().count("->") < 100 and "deep_419" in report.to_dot(full=True)


def without_a_file(source):
    scope = {"jax": jax}
    exec(compile(f"fn = {source}", __file__ + ".missing", "exec"), scope)
    return scope["fn"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: None,
        lambda x: x,
        lambda x: (1.0, x[:0] * 2),
        lambda x: jnp.broadcast_to(x, (2, *x.shape)),
        lambda x: jax.lax.cond(x[0, 0] > 0, two_groups, on_xla, x),
        lambda x: [x * k for k in range(30)],
        jax.nn.softmax,
        without_a_file("lambda x: jax.nn.softmax(x).sort()"),
    ],
    ids=["nothing", "identity", "empty", "view", "branch", "results", "no lines", "no file"],
)
def test_odd_programs_have_every_view(fn):
    report = cinnjax.explain(cinnjax.fuse(fn, backend="native"), X)
    counted = words.count(report.operations, "operation")

    assert counted in report.to_text(full=True) and counted in Page(report.to_html()).text
    assert {group.name for group in report.groups} <= set(texts(report.to_svg()))


def test_a_listing_is_a_string_that_shows_highlighted(report):
    loops = report.kernels[0].loops

    assert isinstance(loops, str) and Page(loops._repr_html_()).text == loops
    assert '<span class="cj-k">for</span>' in loops._repr_html_()


def test_quantities():
    assert [words.size(n) for n in (0, 999, 999_600, 12_345_678)] == ["0 B", "999 B", "1 MB", "12.3 MB"]
    assert [words.duration(s) for s in (2.5e-6, 0.0312, 4000)] == ["2.5 us", "31.2 ms", "4,000 s"]
