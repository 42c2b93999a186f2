"""Plain attention under `packed` runs on a fused kernel on a mesh too."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform.test_cross_attention import attend
from tests.jaxpack.transform.test_fusing import as_cudnn, on_any_kernel, only
from tests.parallel import meshes, test_packed
from tests.parallel.test_packed import LENGTH, MASK

pytestmark = [meshes.on_eight, pytest.mark.slow]


def window(w, batch, x):
    is_near = ~jnp.tri(LENGTH, k=-9, dtype=bool)[None, None]
    return h.attention(w, x, lambda s: jnp.where(h.causal(batch) & is_near, s, -1e9))


def to_every_third(w, batch, x):
    is_real = batch["mask"][:, None, None, ::3] != 0
    return attend(w, x, x[:, ::3], lambda s: jnp.where(is_real, s, -1e9))


@pytest.mark.parametrize(
    ("layer", "kind", "sizes"),
    [
        (h.causal_attention, AxisType.Explicit, {"rows": 4, "heads": 2}),
        (window, AxisType.Auto, {"rows": 8, "heads": 1}),
        (to_every_third, AxisType.Auto, {"rows": 4}),
    ],
    ids=["causal, with split heads", "a window, with an axis of one device", "cross"],
)
def test_rows_that_span_devices(layer, kind, sizes):
    loss = test_packed.model(layer)
    expected = test_packed.expected_of(loss)
    layout = jaxpack.plan(MASK, capacity=300)
    mesh = meshes.mesh_of(kind, **sizes)
    takes = (lambda _: True) if layer is window else as_cudnn
    with on_any_kernel(takes), only("kernel"), meshes.within(mesh):
        found = test_packed.step_of(loss)(*test_packed.on_mesh(mesh, layout))
        h.assert_close(jax.device_get(found), expected)
