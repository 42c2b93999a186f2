"""Settings shared by the tests and the docstring examples."""

import gc
import importlib.metadata
import os
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

from tests import sampling, type_checks
from tests.absent import ABSENT, lacked_by

with jaxtyping.install_import_hook("jaxpack._jax", f"{type_checks.__name__}.after_the_call"):
    import jaxpack

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU would otherwise round float32 products to TF32, far past the tests' tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")

# The arrays are tiny, so the time goes into compiling, and into threads that wait for each other.
# The cache outlasts a run. The check command runs with the usual compiler.
CACHE = os.environ.get("JAXPACK_TEST_CACHE", str(Path(__file__).parent / ".cache" / "jax"))
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):
    FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", FLAGS)
# With these libraries loaded, a full collection takes about half a second.
gc.set_threshold(100_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

NAMES_FOR_EXAMPLES = {"jax": jax, "jnp": jnp, "np": np, "jaxpack": jaxpack}
collect_ignore = ["tests/gpu_compile"]
collect_ignore_glob = ["jaxpack/nn/*", "jaxpack/trainers/_tunix/*"] if "flax" in ABSENT else []
if "torch" in ABSENT:
    collect_ignore_glob += ["torch_bridge/*", "tests/torch_bridge/*", "tests/stand_ins/*"]
else:
    import torch

    torch.set_num_threads(1)
    NAMES_FOR_EXAMPLES["torch"] = torch


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(NAMES_FOR_EXAMPLES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sampling.leave_the_rest_to_the_slow_tests(items)


def pytest_collection_finish():
    # What the imports made stays to the end, so no collection needs to visit it.
    gc.freeze()


def _skipped_if_it_lacks_a_package(report):
    if report.failed and (name := lacked_by(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_it_lacks_a_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_it_lacks_a_package((yield))


def pytest_report_header():
    names = [name for name in ("jax", "flax", "torch") if name not in ABSENT]
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
