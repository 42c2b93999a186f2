"""Both packages, for the tests that call them directly."""

import jax.numpy as jnp
import pytest

import jaxpack
from tests.absent import ABSENT

CONVERTERS = {jaxpack: jnp.asarray}
if "torch" not in ABSENT:
    import torch

    import torch_bridge

    CONVERTERS[torch_bridge] = torch.tensor

_NAMES = [lib.__name__ for lib in CONVERTERS]
libraries = pytest.mark.parametrize("lib", CONVERTERS, ids=_NAMES)
libraries_with_arrays = pytest.mark.parametrize(("lib", "convert"), CONVERTERS.items(), ids=_NAMES)
