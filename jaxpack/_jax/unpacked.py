"""A switch that makes `packed` call its function as it is, for a trace that is only looked into."""

import jax

# It is part of the key of `jit`'s caches, so a trace made under it is never reused outside it.
unpacked = jax.make_user_context(False)
