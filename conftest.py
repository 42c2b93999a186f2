"""Settings shared by the tests and the docstring examples."""

import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpack

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU would otherwise round float32 products to TF32, far past the tests' tolerances.
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, torch=torch, jaxpack=jaxpack)
