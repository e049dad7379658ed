"""The manual matches the product: its examples run, its names exist, and its links lead somewhere."""

import contextlib
import logging
import re
import runpy
from unittest import mock

import pytest

import cinnjax
from cinnjax.report import benchmark, check, model, profile, tune
from cinnjax.trial import contest, difference
from docs import generate
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_operations_is_current():
    assert (ROOT / "docs/operations.md").read_text() == generate.operations(), "run python docs/generate.py"


def test_the_example_prints_its_groups_and_a_speed_up(capsys):
    runpy.run_path(str(ROOT / "docs/example.py"))

    printed = capsys.readouterr().out
    assert re.search(r"step_0: reduction.*cinnjax runs it.*step_0\.kernel.*\d\.\d+x", printed, re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/reports.md"])
def test_examples_run(page, caplog):
    """A block marked `python` runs, after those before it. One marked `py` is a fragment."""
    caplog.set_level(logging.WARNING, "cinnjax")  # Restores the level afterwards.
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)

    assert blocks
    with mock.patch.object(logging, "basicConfig"), contextlib.ExitStack() as stack:
        stack.callback(cinnjax.disable)
        exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    "documented",
    [
        *(model.Report, model.GroupReport, model.Kernel, model.Refusal),
        *(check.Check, check.GroupCheck, benchmark.Benchmark, benchmark.Timing),
        *(profile.Profile, profile.Part, profile.Line, tune.Tuning, contest.Attempt),
    ],
)
def test_documented_attributes_exist(documented):
    section = (ROOT / "docs/api.md").read_text().split(f"# {documented.__name__}\n")[1].split("\n#")[0]
    names = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))

    assert names and set(names) <= {*dir(documented), *documented.__annotations__}


def test_documented_tolerances_are_the_real_ones():
    rows = re.findall(
        r"^\| (b?float\d+) \| (\S+) \| (\S+) \|", (ROOT / "docs/reports.md").read_text(), re.MULTILINE
    )

    assert {name: tuple(map(float, values)) for name, *values in rows} == difference._TOLERANCES


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\(([\w./]+\.(?:md|ipynb|py|png|svg))(?:#([\w-]+))?\)", page.read_text()
    ):
        target = page.parent / path
        assert target.is_file(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
