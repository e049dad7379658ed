"""All that cinnjax knows about JAX's versions and private names. The rest of it says `compat.NAME`.

Private names are looked up on use, so that a JAX that has moved one fails only the programs that need it.
"""

# ruff: noqa: F403
from cinnjax.jax_ir.compat.avals import *
from cinnjax.jax_ir.compat.equations import *
from cinnjax.jax_ir.compat.functions import *
from cinnjax.jax_ir.compat.hooks import *
from cinnjax.jax_ir.compat.lowering import *
from cinnjax.jax_ir.compat.meshes import *
from cinnjax.jax_ir.compat.primitives import *
from cinnjax.jax_ir.compat.sources import *
