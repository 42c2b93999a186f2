"""These tests need a process of their own, so pytest collects them only when given this folder."""

import jax

# The cards are only described, so JAX must not look for real ones. Custom partitioning needs as
# many devices in the process as the program has.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# The programs are to be those that a user gets.
jax.config.update("jax_default_matmul_precision", None)
jax.config.update("jax_disable_most_optimizations", False)
jax.config.update("jax_enable_compilation_cache", False)
