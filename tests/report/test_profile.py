"""`profile` finds each part, and the lines that it came from. No test depends on how long one takes."""

import inspect
import re
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import cinnjax
from cinnjax.report import meters, roofline
from tests.support import normal

X, W = normal(256, 512), normal(512, 512)
REAL_PEAK = roofline.peak.__wrapped__


def program(x, w):
    columns = jnp.exp(x).sum(0)  # columns
    x = x / columns
    x = jnp.cumsum(x - x.max(1, keepdims=True), 1)  # rows

    def step(c, _):
        y = jax.nn.softmax(c)  # softmax
        return y @ w, None  # product

    return lax.scan(step, x, length=3)[0]


def line_of(comment):
    lines, first = inspect.getsourcelines(program)
    return first + next(n for n, line in enumerate(lines) if line.endswith(f"# {comment}\n"))


@pytest.fixture(autouse=True, scope="module")
def known_peak():
    with mock.patch.object(roofline, "peak", return_value=roofline.Peak(1e9, 2e9)):
        yield


@pytest.fixture(scope="module")
def profile():
    return cinnjax.profile(cinnjax.fuse(program, backend="native", deny=["dot_general"]), X, W, seconds=0.01)


def part_at(profile, comment, primitive):
    (part,) = (part for part in profile.parts if primitive in part.primitives and _has(part, comment))
    return part


def _has(part, comment):
    return line_of(comment) in [source.line for source in part.sources]


def test_each_kernel_of_a_group_has_its_own_time_and_lines(profile):
    columns, rows = part_at(profile, "columns", "reduce_sum"), part_at(profile, "rows", "cumsum")

    assert columns.name.split(".")[0] == rows.name.split(".")[0] and columns is not rows
    assert not _has(columns, "rows") and "cumsum" not in columns.primitives
    assert (rows.runner, rows.runs) == ("cinnjax", 1) and rows.seconds > 0 < columns.seconds
    assert rows.bandwidth_share == pytest.approx(rows.bytes_moved / rows.seconds / 2e9)


def test_both_sides_are_found_inside_a_loop(profile):
    softmax, product = part_at(profile, "softmax", "exp"), part_at(profile, "product", "dot_general")

    assert (softmax.runner, softmax.runs, product.runner, product.runs) == ("cinnjax", 3, "xla", 3)
    assert product.flops == 3 * 2 * 256 * 512 * 512
    assert product.bytes_moved == 3 * (2 * X.nbytes + W.nbytes)
    assert product.peak_share == pytest.approx(product.flops / product.seconds / 1e9)
    assert not any(part.name.startswith("while") for part in profile.parts)


def test_the_lines_share_all_the_time_of_their_parts(profile):
    total = sum(part.seconds for part in profile.parts if part.sources)
    product = next(line for line in profile.lines if line.source.line == line_of("product"))

    assert sum(line.seconds for line in profile.lines) == pytest.approx(total)
    assert product.seconds >= part_at(profile, "product", "dot_general").seconds * 0.999


def test_the_views_show_parts_and_colour_source_and_graph(profile, tmp_path):
    profile.save(tmp_path / "profile.html", full=True)
    page = (tmp_path / "profile.html").read_text()

    assert re.search(r"program_0\.kernel0 .*% .*of (peak|bandwidth)", profile.to_text(full=True))
    assert "return y @ w" in profile.to_text(full=True)
    assert 'fill="#e5484d"' in page and "background-color: #e5484d" in page
    with pytest.raises(ValueError, match=r"must end in \.html, \.txt"):
        profile.save(tmp_path / "profile.png")


def test_a_librarys_lines_are_found_behind_its_own_jit():
    optax = pytest.importorskip("optax")
    loss = lambda x: jax.jit(optax.softmax_cross_entropy)(x, x).sum()

    found = cinnjax.profile(loss, X, seconds=0.01)

    assert {line.source.file for line in found.lines} == {__file__}
    assert {line.source.function for line in found.library_lines} == {"softmax_cross_entropy"}


def test_a_program_that_is_all_xlas_and_donates_its_argument():
    x = jnp.asarray(X)
    found = cinnjax.profile(cinnjax.fuse(lambda x: jnp.sin(x), allow=[], donate_argnums=0), x, seconds=0.01)

    assert [(part.runner, part.primitives) for part in found.parts] == [("xla", ("sin",))]
    assert not x.is_deleted()


def test_the_work_of_an_open_ended_loop_is_unknown():
    halve = lambda x: lax.while_loop(lambda x: x.max() > 0.1, lambda x: x / 2, x)
    parts = cinnjax.profile(cinnjax.fuse(halve, backend="native"), X, seconds=0.01).parts
    (part,) = (part for part in parts if "div" in part.primitives)

    assert {part.runner for part in parts} == {"cinnjax"}, "the ballast of a long call is no part"
    assert (part.flops, part.peak_share, part.bandwidth_share) == (None, None, None)


def test_an_instruction_lasts_until_its_last_thread_ends():
    spans = ("add", 0, 10), ("end: add", 90, 100), ("mul", 200, 230), ("other", 0, 999)
    events = [SimpleNamespace(name=name, start_ns=start, end_ns=end) for name, start, end in spans]
    with mock.patch.object(meters.compat, "profiled", return_value=events):
        found = meters.traced(None, {"add", "mul"})

    assert found == {"add": (1, pytest.approx(100e-9)), "mul": (1, pytest.approx(30e-9))}


def test_the_peak_is_work_over_the_best_time(monkeypatch):
    monkeypatch.setattr(roofline, "_SIDE", 10)
    monkeypatch.setattr(roofline, "_STREAM_BYTES", 400)
    monkeypatch.setattr(roofline.timing, "timed", lambda call: lambda: [call(), 0.5][1])

    assert REAL_PEAK() == roofline.Peak(4000, 1600)


def test_jaxs_profiler_names_a_group_inside_a_loop():
    text = cinnjax.fuse(program, backend="native", deny=["dot_general"]).lower(X, W).compile().as_text()
    names = [name for name, found in meters.instructions(text).items() if found.group]

    assert sorted(name.split(".")[0] for name in names) == ["cinnjax_program_0", "cinnjax_program_1"]
