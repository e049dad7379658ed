"""Runs the notebooks again and stores their outputs: `python notebooks/refresh.py [NOTEBOOK...]`.

It needs the `test` and `libraries` extras. The outputs hold timings, so use a quiet machine.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(notebook):
    """Runs every cell in a new process, with an empty kernel cache, so that each first call is a cold one."""
    with tempfile.TemporaryDirectory() as cache:
        client = NotebookClient(
            notebook, timeout=600, startup_timeout=600, record_timing=False, coalesce_streams=True
        )
        return client.execute(env=os.environ | {"CINNJAX_CACHE_DIR": cache})


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        print(Path(path).name, flush=True)
        nbformat.write(execute(nbformat.read(path, as_version=4)), path)
