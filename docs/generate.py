"""Writes `operations.md` from the compiler's own tables: `python docs/generate.py`.

With `--picture`, it also takes the README's picture of a report, for which `chromium` must be on the PATH.
"""

import argparse
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp

import cinnjax
from cinnjax import importer
from cinnjax.frontend.decompose import DECOMPOSITIONS
from cinnjax.importer.scalars import EXPRESSION
from cinnjax.ir.dtypes import ELEMENT_TYPES
from cinnjax.jax_ir import catalogue
from cinnjax.policy import partition as limits
from cinnjax.policy.sorting import LONGEST_RANKED

DOCS = Path(__file__).parent


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _rows(table):
    """A row for each value of `table`, with its keys."""
    keys = defaultdict(list)
    for name, value in table.items():
        keys[value].append(name)
    return "\n".join(f"| {value} | {_names(names)} |" for value, names in keys.items())


def operations():
    return f"""\
# Supported operations

<!-- Generated from the compiler's tables by `python docs/generate.py`. -->

Any JAX program runs. This page lists what can run in cinnjax's kernels; the rest stays with XLA.
`cinnjax.explain` gives the answer for one program, and `jax.make_jaxpr` shows its primitives.

## Types

{", ".join(f"`{dtype.numpy}`" for dtype in ELEMENT_TYPES)}, `complex64`, `complex128`, and JAX's default
random keys. Shapes must be static. Any rank works, 0 included.

## Primitives

| Kind | Primitives |
|---|---|
{_rows(dict(sorted(catalogue.SUPPORTED.items(), key=lambda item: catalogue.KINDS.index(item[1]))))}

`constant` is a value that the function closes over, and `resize` is `jax.image.resize` along one axis.
These are compiled from plain JAX code in place of XLA's routine: {_names(DECOMPOSITIONS)}.
Where it is quicker, a CPU kernel calls SciPy's LAPACK for {_names(catalogue.CALLED_IN_KERNELS)}.
XLA keeps a `qr` with pivoting, an `eigh` or `svd` with a chosen algorithm, and `perturb_singular`.

On complex numbers, only these are supported: {_names(catalogue.ON_COMPLEX)}.
On a CPU, so are {_names(catalogue.COMPLEX_IN_LAPACK)}.

## Size limits

`backend="native"` takes an operation of any size, but for these:

| Operation | Is fused if |
|---|---|
| `sort`, `top_k` | on a GPU, its axis has at most {LONGEST_RANKED:,} elements, or only a few are found |
| `scan`, `while`, `cond` | its whole body is. Otherwise the body has groups of its own |

`backend="auto"` also leaves to XLA what [the estimate](architecture.md#ours-or-xlas) says is quicker there:
a lone large product or factorisation, and groups with too little work.

A group with more than {limits.PIECE_EQUATIONS:,} operations or {limits.PIECE_RESULTS} results is cut \
into pieces, where the least has to be stored.
`backend="auto"` takes no loop of over {limits.UNCUT_EQUATIONS:,} operations whole, and no piece that could \
not be cut below that.

## Other primitives

Another library's primitive is replaced by its insides if its rule is `mlir.lower_fun`, unless `allow` or
`deny` names it. Any other that this page does not name is lowered to StableHLO. It is fused if
it has no side effect, and uses only these operations:

{_names(importer.RULES.keys() - {EXPRESSION})}.

## Always left to XLA

| Reason | Primitives |
|---|---|
{_rows(catalogue.REFUSED)}

A barrier inside a loop or branch does not keep that from being compiled whole. A plain `jit` is inlined.
The body of a `shard_map`, or of a `jit` that stays, still gets groups.
"""


def classify(x, gain, w):
    centred = x - x.mean(-1, keepdims=True)
    normal = centred * gain / centred.std(-1, keepdims=True)
    logits = normal @ w
    return jax.nn.softmax(jnp.tanh(logits / 30) * 30)


def picture(path):
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(4096, 1024), (1024,), (1024, 1024)])
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        cinnjax.explain(classify, *shapes).save(page)
        options = "headless disable-gpu disable-background-networking disable-component-update no-first-run"
        options += " hide-scrollbars window-size=1000,780 force-device-scale-factor=1.5"
        options += " no-sandbox" * (os.geteuid() == 0)  # Chromium will not start as root without it.
        flags = [f"--{option}" for option in options.split()]
        command = ["chromium", *flags, f"--user-data-dir={folder}", f"--screenshot={path}", page.as_uri()]
        subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", action="store_true", help="also write report.png")
    if parser.parse_args().picture:
        picture(DOCS.resolve() / "report.png")
    (DOCS / "operations.md").write_text(operations())
