"""The built wheel is whole: the README's example runs from it, elsewhere, with no compiler on the PATH."""

import os
import subprocess
import sys
import zipfile

from tests.support import ROOT


def test_the_example_runs_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("cinnjax-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = (path for path in (ROOT / "cinnjax").rglob("*.*") if "__pycache__" not in path.parts)
    assert shipped == {path.relative_to(ROOT).as_posix() for path in sources}

    script = (ROOT / "docs" / "example.py").read_text() + "\nprint(cinnjax.__file__)"
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": "", "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    assert "kernel" in result.stdout
    assert result.stdout.splitlines()[-1].startswith(str(tmp_path))
