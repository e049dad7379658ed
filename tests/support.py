"""What tests of several topics share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start_python(script, **environment):
    """A fresh interpreter that can import the package and the tests."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What `process` printed, once it has succeeded. The time limit turns a deadlock into a failure."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(script, **environment):
    return output_of(start_python(script, **environment))
