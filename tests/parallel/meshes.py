"""What the tests on virtual devices share. `test_devices.py` starts the process that has eight."""

import contextlib
import math
import re
from collections import Counter

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

HAS_EIGHT = jax.config.jax_num_cpu_devices == 8
on_eight = pytest.mark.skipif(not HAS_EIGHT, reason="runs in the process with eight devices")
axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def mesh_of(kind, **sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def within(mesh):
    return jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def placed(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def collectives(compiled):
    """How many there are of each kind. One inside a loop is an error, since it runs many times."""
    outside, _, main = compiled.as_text().partition("\nENTRY")
    call = re.compile(rf" ({COLLECTIVE.pattern})(?:-start)?\(")
    assert not call.search(outside)
    return Counter(call.findall(main))


def operations(compiled):
    """On one device."""
    return compiled.cost_analysis()["flops"]


def bytes_held(compiled):
    """On one device."""
    held = compiled.memory_analysis()
    return held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
