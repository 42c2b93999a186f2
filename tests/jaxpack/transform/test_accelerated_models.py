"""Models on the path that they take on an accelerator, with their kernels run on a CPU.

`make test-models` installs all their packages but gemma and MaxText, which need Python 3.12.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxpack
from benchmarks import accelerated
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.test_models import perturbed

# No other size has 3 as a factor, so only an array on the grid has a size that 3 divides.
LENGTH = 3 * 128
CAPACITY = 256
PRODUCTS = ("dot_general", "ragged_dot_general", "pallas_call")


def batch_of(starts, ends):
    columns = np.arange(LENGTH)
    mask = np.int32((columns >= np.c_[starts]) & (columns < np.c_[ends]))
    ids = np.random.default_rng(0).integers(1, accelerated.VOCABULARY, mask.shape, np.int32)
    return {"ids": ids, "mask": mask}


BATCHES = [batch_of([0, 0], [170, 21]), batch_of([230, 100], [LENGTH, 150])]


def padded_products(jaxpr):
    """Those of an array on the grid with weights. Attention multiplies no weights."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in PRODUCTS:
            floats = [x.aval for x in equation.invars if jnp.issubdtype(x.aval.dtype, jnp.floating)]
            if {x.size % 3 == 0 for x in floats if x.ndim > 1} == {True, False}:
                yield [x.shape for x in floats]
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from padded_products(inner)


@pytest.fixture(autouse=True)
def _as_these_packages_are_run():
    with jax.numpy_rank_promotion("allow"), cudnn_stand_in.found():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", accelerated.MODELS)
def test_a_model_gets_its_own_numbers_and_only_attention_stays_on_the_grid(name):
    package, build = accelerated.MODELS[name]
    pytest.importorskip(package)
    layouts = [jaxpack.plan(batch["mask"], capacity=CAPACITY) for batch in BATCHES]
    with build() as model:
        params = perturbed(model.params)
        padded = jax.jit(jax.value_and_grad(model.loss)).trace(params, BATCHES[0])
        packed = h.packed_step(model.loss).trace(params, BATCHES[0], layouts[0])
        assert list(padded_products(padded.jaxpr))
        assert list(padded_products(packed.jaxpr)) == []
        padded, packed = (step.lower().compile() for step in (padded, packed))
    tolerance = 2e-3 if "cuDNN" in name else 2e-5
    for batch, layout in zip(BATCHES, layouts, strict=True):
        h.assert_close(packed(params, batch, layout), padded(params, batch), tolerance)
