"""Compiling for H100s on a machine with no GPU. XLA then tells a program's memory and structure.

Nothing runs, and nothing is autotuned. Triton kernels are compiled. cuDNN's calls pass unchecked,
and their workspace is not counted.
"""

import collections
import functools
import importlib.util
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.interpreters import mlir

from tests.jaxpack.jax.attention import cudnn_stand_in

needs_plugin = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
    reason="needs JAX's CUDA plugin, which `make test-gpu-compile` installs",
)
on_one_and_four = pytest.mark.parametrize("cards", [1, 4])

KERNELS = {"cudnn": "__cudnn$fmha", "pallas": "__gpu$xla.gpu.triton"}
"""How the names of each fused kernel's custom calls begin."""
_CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 } runtime_version { major: 12 minor: 9 }
"""
_ARRAY = re.compile(r"\b(?:pred|[a-z]+\d+)\[([\d,]*)\]")


class Program(NamedTuple):
    """What each card runs. Shapes and sizes are those on one card."""

    text: str
    """The optimised HLO."""
    scratch: int
    """The bytes that it needs besides its arguments and results."""

    @property
    def calls(self):
        """How many custom calls there are of each name."""
        return collections.Counter(re.findall(r'custom_call_target="([^"]+)"', self.text))

    @property
    def kernels(self):
        """The fused attention kernels that it calls, by their keys in `KERNELS`."""
        return {name for name, start in KERNELS.items() for x in self.calls if x.startswith(start)}

    def shapes(self, operation=r"[\w-]+"):
        """Of the results of each `operation`, which is a pattern. Those inside fusions count."""
        results = re.findall(rf" = (.*?) (?:{operation})(?:-start)?\(", self.text)
        found = _ARRAY.findall(" ".join(results))
        return {tuple(int(n) for n in shape.split(",") if n) for shape in found}

    def largest(self, operation=r"[\w-]+"):
        """The number of entries in the largest of `shapes`, or 0."""
        return max(map(math.prod, self.shapes(operation)), default=0)


@functools.cache
def mesh_of(cards):
    """Its one axis is automatic, and is named "data"."""
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=_CARD, topology=f"1x1x{cards}"
    )
    return jax.sharding.Mesh(found.devices, "data")


def array(shape, dtype, *spec, cards=1):
    """An argument for `compiled`. `spec` is its `PartitionSpec`, in which "data" splits an axis."""
    sharding = jax.NamedSharding(mesh_of(cards), jax.P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def compiled(function, *arguments):
    """`jit(function)` on the cards that its arguments, which are pytrees of `array`s, lie on."""
    # A callback stays in the program, but there is no backend to hand its Python function to.
    no_backend = mock.patch.object(mlir.ModuleContext, "get_backend", return_value=None)
    with cudnn_stand_in.found("9.0"), no_backend:
        lowered = jax.jit(function).lower(*arguments)
        lowered._lowering.compile_args["host_callbacks"] = ()
        done = lowered.compile({"xla_gpu_autotune_level": "0"})
    return Program(done.as_text(), done.memory_analysis().temp_size_in_bytes)
