"""Programs that JAX users write, in families by the kind of fusion that they need."""

import contextlib
import importlib
import importlib.util

import jax
import numpy as np

from benchmarks.programs.common import BUILDERS

QUICK = "rows pointwise reduce index loops models reported fields mixed losses libraries".split()
"""The families that tests and the hunt draw on. The others take long to compile or to import."""

FAMILIES = [*QUICK, "routines", "nets", "science", "applications"]

# The modules that each family needs. An extra of the same name installs them.
LIBRARIES = {
    "libraries": "blackjax diffrax flax optax",
    "nets": "flax keras optax",
    "science": "diffrax dynamax dynamiqs exponax interpax lineax mujoco numpyro optimistix ott pgx tinygp",
    "applications": "distrax e3nn_jax evosax gymnax jax_cfd jraph quadax rlax",
}


def missing_libraries(family):
    """What the family needs and cannot find. Without them it is left out."""
    return [name for name in LIBRARIES.get(family, "").split() if importlib.util.find_spec(name) is None]


def names(words=("",), families=QUICK):
    """The programs whose names contain any of `words`. A word with a slash starts with its family's name."""
    for family in families:
        may_match = any("/" not in word or family.endswith(word.split("/")[0]) for word in words)
        if may_match and not missing_libraries(family):
            importlib.import_module(f"{__name__}.{family}")
    return [
        name for name in BUILDERS if name.split("/")[0] in families and any(word in name for word in words)
    ]


@contextlib.contextmanager
def built(name, size=1.0, seed=0):
    """A program's function and arguments, in the precision that it asks for."""
    with jax.enable_x64(name.endswith("_f64")):
        yield BUILDERS[name](np.random.default_rng(seed), size)
