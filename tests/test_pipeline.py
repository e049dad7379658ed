"""One driver serves both targets, and `explain` shows the IR after each of its passes."""

import jax
import jax.numpy as jnp
import pytest

import cinnjax
from cinnjax import pipeline
from tests.support import compiled, normal

PASSES = {
    "cpu": "import, add in place, follow masks, sink broadcasts, "
    "simplify, lay out operands, inline, remove copies, block products, nest, "
    "distribute, allocate, reshape loops, bind loops, unroll",
    "cuda": "import, add in place, follow masks, sink broadcasts, "
    "simplify, inline, remove copies, nest, allocate, "
    "reshape nests, bind launches",
}


@pytest.fixture(scope="module", params=PASSES)
def report(request):
    fused = cinnjax.fuse(lambda x: jax.nn.softmax(x), backend="native")
    return cinnjax.explain(fused, normal(512, 300), platform=request.param)


def test_every_pass_has_a_listing_of_the_same_computation(report):
    passes = report.groups[0].passes

    assert list(passes) == PASSES[report.platform].split(", ") and len(passes) == len(list(passes))
    assert all("exp(" in listing for listing in passes.values())


def test_the_listings_go_from_the_graph_to_scheduled_loops(report):
    passes = report.groups[0].passes
    first, *_, last = passes.values()

    assert "reduce max" in first and "reduce max" not in passes["inline"]
    assert len({first, passes["inline"], passes["nest"], passes["allocate"], last}) == 5
    assert "lanes" in last and "lanes" not in passes["allocate"]


def test_a_wrong_name_lists_the_right_ones(report):
    with pytest.raises(KeyError, match=f"no pass named 'fuse'.*{PASSES[report.platform]}"):
        report.groups[0].passes["fuse"]


def test_a_group_has_its_plan_and_its_estimate(report):
    (group,) = report.groups

    assert bool(group.plan.team) == (report.platform == "cuda") != bool(group.plan.lanes)
    assert group.estimate.ours > 0 and group.estimate.xla > 0


def test_a_group_that_xla_runs_has_no_passes():
    (group,) = cinnjax.explain(cinnjax.fuse(lambda x: x * 2 + 1, backend="xla"), normal(9)).groups

    assert not group.passes and group.plan is None


@pytest.mark.parametrize("quiet_seconds, logs", [(0, True), (1e6, False)])
def test_only_a_long_compile_logs_its_passes(quiet_seconds, logs, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "_QUIET_SECONDS", quiet_seconds)
    with caplog.at_level("INFO", "cinnjax"):
        compiled(jnp.cumsum, jnp.ones(9))
    assert ('the pass "nest" is done' in caplog.text) == logs
