"""Settings shared by the tests and the docstring examples."""

import gc
import os
import tempfile

import hypothesis
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
import torch

from tests import type_checks

with jaxtyping.install_import_hook("jaxpack._jax", f"{type_checks.__name__}.after_the_call"):
    import jaxpack

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU would otherwise round float32 products to TF32, far past the tests' tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")

# The arrays are tiny, so the time goes into compiling, and into threads that wait for each other.
# Every process of one run shares a cache. The check command runs with the usual compiler.
if "JAXPACK_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAXPACK_TEST_CACHE"] = _cache.name
jax.config.update("jax_compilation_cache_dir", os.environ["JAXPACK_TEST_CACHE"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
torch.set_num_threads(1)
# With these libraries loaded, a full collection takes about half a second.
gc.set_threshold(100_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, torch=torch, jaxpack=jaxpack)
