"""The benchmark programs are right on our kernels, and the command that times them notices a wrong one."""

from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks import measure, nets, programs
from benchmarks.__main__ import main
from cinnjax import api
from cinnjax.report import roofline
from tests.support import run_natively


@pytest.mark.parametrize("name", programs.names(families=[*programs.QUICK, "routines"]))
def test_program_agrees_with_jit(name):
    with programs.built(name, size=0.05) as (fn, args):
        assert measure.agree(run_natively(fn, *args), jax.jit(fn)(*args))


@pytest.mark.parametrize(
    "wrong",
    [np.float32([1, 2.01, np.inf]), np.float32([1, np.nan, np.inf]), np.float32([1, 2, 3]), [1, 2, np.inf]],
    ids=["value", "nan", "finite", "dtype"],
)
def test_a_wrong_result_does_not_agree(wrong):
    right = np.float32([1, 2, np.inf])

    assert measure.agree(right, right)
    assert not measure.agree(np.asarray(wrong), right)


def test_the_command_prints_and_saves_the_table(tmp_path, capsys):
    table = tmp_path / "table.md"

    assert main(["rows/softmax", "--size", "0.2", "--no-torch", "--markdown", str(table)]) == 0
    assert "Wrong results: 0 of 1" in capsys.readouterr().out
    assert "| rows/softmax |" in table.read_text()


def test_the_command_shows_a_wrong_result_and_fails(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"

    with mock.patch.object(api, "build", lambda source: jax.jit(lambda *args: source.function(*args) * 1.01)):
        assert main(["rows/softmax", "--size", "0.01", "--no-torch", "--chart", str(chart)]) == 1

    assert "WRONG" in capsys.readouterr().out
    assert "WRONG" in chart.read_text()


@pytest.mark.parametrize("arguments, cause", [(["sofmax"], "'sofmax'"), (["--size", "0"], "--size must")])
def test_bad_arguments_are_named(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(programs, "FAMILIES", programs.QUICK)
    with pytest.raises(SystemExit):
        main(arguments)

    assert cause in capsys.readouterr().err


def test_a_networks_least_times_count_each_product_and_array(monkeypatch):
    def fn(x, w):
        y = jax.lax.scan(lambda x, _: (jax.nn.relu(jax.jit(jax.lax.dot)(x, w)), None), x, length=3)[0]
        return y.astype("bfloat16") @ w[:, :2].astype("bfloat16")

    args = np.ones((4, 8), np.float32), np.ones((8, 8), np.float32)
    monkeypatch.setitem(programs.BUILDERS, "nets/tiny", lambda rng, size: (fn, args))
    monkeypatch.setattr(nets, "_product_rate", lambda dtype: 1 / dtype.itemsize)
    monkeypatch.setattr(roofline, "peak", lambda: roofline.Peak(1, 2))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)

    result = nets.run("nets/tiny", 1, peers=[])

    assert result.product_seconds == 3 * (2 * 4 * 8 * 8) * 4 + (2 * 4 * 8 * 2) * 2
    assert result.memory_seconds == (4 * 32 + 4 * 64 + 2 * 8) / 2
    assert dict(zip(nets.HEADINGS, result.cells(), strict=True))["result"] == "ok"


def test_a_peer_with_another_result_is_not_timed():
    with pytest.raises(RuntimeError, match="the peer is off by 1e-02"):
        measure.peer_seconds("the peer", lambda: [np.float32(1.01)], list, np.float32(1), 5e-4)
