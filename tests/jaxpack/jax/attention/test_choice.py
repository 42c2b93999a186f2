"""Which kernel a program gets, read off the program once it is lowered for each platform."""

import contextlib
import functools
import math
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

import jaxpack
from jaxpack._core.runtime import compat
from jaxpack._core.shared_layout import Branches
from jaxpack._jax.attention import choice, fused, mosaic, pallas
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.jax.attention.interpreter import (
    HAS_TRITON,
    assert_close,
    inputs,
    needs_triton,
    with_gradients,
)

CALLS = {"splash": "@tpu_custom_call", "cudnn": "@__cudnn$fmha", "pallas": "triton"}
each_default = pytest.mark.parametrize(("name", "platform"), [("splash", "tpu"), ("cudnn", "cuda")])
each_kernel = pytest.mark.parametrize(
    ("name", "platform"),
    [("splash", "tpu"), ("cudnn", "cuda"), pytest.param("pallas", "cuda", marks=needs_triton)],
)
AFTER_CUDNN = {"pallas"} if HAS_TRITON else set()


@pytest.fixture(autouse=True)
def _on_hopper_with_nothing_said_yet():
    with cudnn_stand_in.found():
        yield


def assert_falls_back(reason, platform, arguments, mesh=None):
    """Both passes get "xla", and one warning between them."""
    q, k, v, ids = arguments
    with pytest.warns(UserWarning, match=f'falls back to the slower "xla".*{reason}') as said:
        assert kernels_in(lowered(with_gradients(None), platform, (ids, q, k, v, q), mesh)) == []
    assert len([warning for warning in said if warning.category is UserWarning]) == 1


def kernels_in(text):
    calls = [line.split("(")[0] for line in text.splitlines() if "stablehlo.custom_call" in line]
    return [name for name, target in CALLS.items() for call in calls if target in call]


def attend(implementation=None):
    return functools.partial(jaxpack.segment_attention, implementation=implementation)


def shapes(tokens=(256,), dim=64, dtype=jnp.bfloat16, sharding=None):
    q = jax.ShapeDtypeStruct((*tokens, 2, dim), dtype, sharding=sharding)
    return q, q, q, jax.ShapeDtypeStruct(tokens, jnp.int32, sharding=sharding)


def mesh_for(platform, sizes=(), names=(), types=()):
    """Newer JAX lowers Triton code without a GPU only when it is told which card to assume."""
    device = AbstractDevice("NVIDIA H100", None, "gpu") if platform == "cuda" else None
    return AbstractMesh(sizes, names, types, abstract_device=device)


def lowered(function, platform, arguments, mesh=None):
    with jax.sharding.use_abstract_mesh(mesh or mesh_for(platform)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def kernels_of_both_passes(platform, arguments, implementation=None, **options):
    q, k, v, ids = arguments
    run = with_gradients(implementation, **options)
    return set(kernels_in(lowered(run, platform, (ids, q, k, v, q))))


@pytest.mark.parametrize(
    ("platform", "dtype", "expected"),
    [
        ("tpu", jnp.bfloat16, {"splash"}),
        ("tpu", jnp.float32, {"splash"}),
        ("cuda", jnp.bfloat16, {"cudnn"}),
        ("cuda", jnp.float16, {"cudnn"}),
        ("rocm", jnp.bfloat16, set()),
        ("cpu", jnp.bfloat16, set()),
    ],
)
def test_the_default_follows_the_platform_lowered_for(platform, dtype, expected):
    assert kernels_of_both_passes(platform, shapes(dtype=dtype), causal=True) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("card", "arguments", "options", "reason"),
    [
        ("9.0", {"dtype": jnp.float32}, {}, "takes bfloat16 or float16, got float32"),
        ("9.0", {}, {"window": (3, 4)}, "does not take a window to the right"),
        ("8.0", {"dim": 136}, {}, "takes a head dim up to 128, or 256 on Hopper, got 136"),
        ("10.0", {"dim": 256}, {}, "takes a head dim up to 128, or 256 on Hopper, got 256"),
    ],
)
def test_what_cudnn_cannot_do_goes_to_the_next_kernel(card, arguments, options, reason, recwarn):
    with cudnn_stand_in.found(card):
        assert kernels_of_both_passes("cuda", shapes(**arguments), **options) == AFTER_CUDNN
        with pytest.raises(ValueError, match=f'implementation="cudnn" {reason}'):
            kernels_of_both_passes("cuda", shapes(**arguments), "cudnn", **options)
    assert any(reason in str(warning.message) for warning in recwarn) != HAS_TRITON


def test_a_jax_without_cudnn_or_triton_falls_back_and_refuses_them_by_name():
    arguments = shapes(tokens=(76,))
    with (
        mock.patch.object(cudnn_stand_in.real, "check_cudnn_version", side_effect=RuntimeError),
        mock.patch.dict(sys.modules, {"jax.experimental.pallas.triton": None}),
    ):
        assert_falls_back('"cudnn" needs cuDNN.*"pallas" needs Pallas. Triton', "cuda", arguments)
        for name, reason in (("cudnn", "needs cuDNN"), ("pallas", "Triton backend, which JAX")):
            with pytest.raises(ValueError, match=reason):
                lowered(attend(name), "cuda", arguments)


@pytest.mark.parametrize(("version", "name"), [(91000, "9.10.0"), (91001, "9.10.1"), (91002, None)])
def test_the_cudnn_releases_whose_attention_is_faulty_are_refused(version, name):
    refusal = pytest.raises(ValueError, match=f"does not run on cuDNN {name}: upgrade")
    with mock.patch.object(cudnn_stand_in.real, "check_cudnn_version", return_value=version):
        arguments = shapes(tokens=(version - 90_900,))
        with refusal if name else contextlib.nullcontext():
            assert kernels_in(lowered(attend("cudnn"), "cuda", arguments)) == ["cudnn"]


@each_default
def test_xla_by_name_is_never_replaced(name, platform):
    assert kernels_in(lowered(attend("xla"), platform, shapes())) == []


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("splash", {"dtype": jnp.float16}, "bfloat16 or float32, got float16"),
        ("splash", {"dim": 264}, "head dim up to 256, got 264"),
        ("splash", {"tokens": (2**17 + 1,)}, "up to 131072 tokens in a row, got 131073"),
        ("splash", {"tokens": (2**16 + 1,), "dim": 136, "dtype": jnp.float32}, "up to 65536 tok"),
        ("cudnn", {"dim": 264}, "256 on Hopper, got 264"),
        ("pallas", {"dtype": jnp.float64}, "float16 or float32, got float64"),
        ("pallas", {"dim": 264}, "head dim up to 256 in bfloat16, got 264"),
        ("pallas", {"dim": 136, "dtype": jnp.float32}, "head dim up to 128 in float32, got 136"),
    ],
)
def test_past_a_limit_the_default_falls_back_and_the_name_is_refused(name, arguments, reason):
    if name == "pallas" and not HAS_TRITON:
        pytest.skip("this JAX has no Triton backend")
    platform = choice.PLATFORMS[name]
    with jax.enable_x64(arguments.get("dtype") == jnp.float64):
        assert_falls_back(reason, platform, shapes(**arguments))
        with pytest.raises(ValueError, match=f'implementation="{name}" takes .*{reason}'):
            lowered(attend(name), platform, shapes(**arguments))


EXTRAS = {
    "branches": lambda ids: {"segment_ids": Branches(ids, ids, ids), "causal": True},
    "key_segment_ids": lambda ids: {"key_segment_ids": ids},
    "block_ids": lambda ids: {"block_ids": ids, "causal": True},
    "a traced window": lambda ids: {"window": (ids.min(), ids.max())},
    "soft_cap": lambda _: {"soft_cap": 30.0},
    "dropout": lambda _: {"dropout": 0.1, "dropout_key": jax.random.key(0)},
}
MASKS = list(EXTRAS)[:4]
TAKES = {"splash": [*MASKS, "soft_cap"], "cudnn": ["key_segment_ids"], "pallas": MASKS}


def with_extra(extra, implementation=None):
    def run(q, k, v, ids):
        options = {"segment_ids": ids} | EXTRAS[extra](ids)
        out, pull = jax.vjp(functools.partial(attend(implementation), **options), q, k, v)
        return out, *pull(out)

    return run


@each_kernel
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_kernel_lowers_with_each_option_or_refuses_it_by_name(name, platform, extra):
    if extra not in TAKES[name]:
        with pytest.raises(ValueError, match=f"does not take {extra}"):
            lowered(with_extra(extra, name), platform, shapes())
        return
    rows = PartitionSpec("rows")
    mesh, arguments = sharded(platform, AxisType.Auto, (2, 2**15), rows)
    run = jax.shard_map(jax.vmap(with_extra(extra, name)), mesh=mesh, in_specs=rows, out_specs=rows)
    text = lowered(run, platform, arguments, mesh)
    assert set(kernels_in(text)) == {name}
    sizes = [math.prod(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]*\d)x", text)]
    assert max(sizes) <= 2 * arguments[0].size, "nothing is quadratic in the tokens"


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_the_default_is_the_first_kernel_with_the_option_or_falls_back(platform, extra):
    here = ["splash"] if platform == "tpu" else ["cudnn", *AFTER_CUDNN]
    expected = [name for name in here if extra in TAKES[name]][:1]
    warning = pytest.warns(UserWarning, match=f"falls back.*does not take {extra}")
    with contextlib.nullcontext() if expected else warning:
        text = lowered(with_extra(extra), platform, shapes(tokens=(79,)))
    assert set(kernels_in(text)) == set(expected)


@pytest.mark.parametrize(
    ("dtype", "dim"), [(jnp.bfloat16, 256), (jnp.float32, 128), (jnp.float32, 256)]
)
def test_the_blocks_of_a_tpu_kernel_leave_half_of_the_fast_memory_for_its_scores(
    dtype, dim, monkeypatch
):
    """A TPU v4 has 16 MiB. The next block is fetched while one is in use, so each counts twice."""
    held = []
    real = mosaic.pl.pallas_call

    def counted(kernel, *, grid_spec, **options):
        def measure(listed, counts, *refs):
            sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(refs)]
            held.append(2 * sum(sizes) - sum(sizes[-len(grid_spec.scratch_shapes) :]))
            return kernel(listed, counts, *refs)

        return real(measure, grid_spec=grid_spec, **options)

    monkeypatch.setattr(mosaic.pl, "pallas_call", counted)
    lowered(with_extra("branches", "splash"), "tpu", shapes((2048,), dim, dtype))
    assert len(held) == 3 and max(held) <= 8 * 2**20


def test_the_limit_on_a_rows_tokens_holds_for_the_keys_too():
    q, _, _, ids = shapes()
    _, k, v, key_ids = shapes(tokens=(2**17 + 1,))
    with pytest.raises(ValueError, match="up to 131072 tokens in a row, got 131073"):
        lowered(
            lambda *x: attend("splash")(*x[1:], key_segment_ids=x[0]),
            "tpu",
            (key_ids, q, k, v, ids),
        )


@each_kernel
def test_old_hardware_falls_back_and_is_refused_by_name(name, platform):
    old = SimpleNamespace(compute_capability="7.5", device_kind="TPU v3")
    arguments = shapes(tokens=(77,))
    with mock.patch.object(fused, "local_devices", return_value=[old]):
        assert_falls_back("or later", platform, arguments)
        with pytest.raises(ValueError, match=r"or later, got (7\.5|TPU v3)"):
            lowered(attend(name), platform, arguments)


@each_kernel
def test_a_jax_without_the_kernel_falls_back_and_is_refused_by_name(name, platform):
    arguments = shapes(tokens=(78,))
    with mock.patch.dict(sys.modules, {f"jaxpack._jax.attention.{x}": None for x in CALLS}):
        assert_falls_back("needs a part of JAX", platform, arguments)
        with pytest.raises(ValueError, match="needs a part of JAX"):
            lowered(attend(name), platform, arguments)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:segment_attention falls back")
def test_a_change_in_jaxs_interface_to_cudnn_goes_to_the_next_kernel(monkeypatch):
    monkeypatch.setattr(compat, "cudnn_attention", None)
    assert kernels_of_both_passes("cuda", shapes(tokens=(75,))) == AFTER_CUDNN


@needs_triton
def test_a_kernel_that_fails_to_lower_falls_back_and_fails_by_name(monkeypatch):
    # Triton has no sort, and says so only once the kernel is lowered.
    monkeypatch.setattr(pallas, "_is_finite", lambda x: jnp.sort(x) > 0)
    assert_falls_back("failed to lower.*sort", "cuda", shapes(tokens=(79,), dtype=jnp.float32))
    with pytest.raises(NotImplementedError, match="sort"):
        lowered(attend("pallas"), "cuda", shapes(tokens=(79,)))


@needs_triton
def test_in_pallas_all_rows_share_a_launch_and_nothing_masks_the_inputs():
    q, k, v, ids = shapes(tokens=(3, 2, 256))
    text = lowered(with_gradients("pallas", causal=True), "cuda", (ids, q, k, v, q))
    assert kernels_in(text) == ["pallas"] * 3 and "stablehlo.while" not in text
    assert not re.search(r"stablehlo\.(select|is_finite).*x64xbf16", text)
    assert re.search(r"stablehlo\.select.*x64xbf16", lowered(attend("xla"), "cuda", (q, k, v, ids)))


@each_kernel
def test_a_kernel_is_refused_on_another_platform(name, platform):
    arrays = jax.device_put((*inputs((4,))[:3], np.ones(4, np.int32)), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=f"runs on {platform}, but this program is for cpu"):
        attend(name)(*arrays)


@each_kernel
def test_a_kernel_lowers_with_64_bit_types_on(name, platform):
    q, k, v, ids = shapes()
    with jax.enable_x64(True):
        arguments = (ids.update(dtype=np.dtype("int64")), q, k, v, q)
        text = lowered(with_gradients(name, window=(3, 0)), platform, arguments)
    assert set(kernels_in(text)) == {name}


def sharded(platform, axis_type, tokens, spec):
    mesh = mesh_for(platform, (2,), ("rows",), (axis_type,))
    return mesh, shapes(tokens, sharding=NamedSharding(mesh, spec))


@each_kernel
def test_each_shard_of_a_shard_map_gets_the_kernel(name, platform):
    rows = PartitionSpec("rows")
    mesh, (q, k, v, ids) = sharded(platform, AxisType.Auto, (2, 256), rows)
    run = jax.shard_map(with_gradients(name), mesh=mesh, in_specs=rows, out_specs=rows)
    assert set(kernels_in(lowered(run, platform, (ids, q, k, v, q), mesh))) == {name}


@each_default
def test_explicitly_sharded_rows_get_the_kernel(name, platform):
    mesh, arguments = sharded(platform, AxisType.Explicit, (2, 256), PartitionSpec("rows"))
    assert set(kernels_in(lowered(attend(), platform, arguments, mesh))) == {name}


@each_kernel
def test_a_row_left_to_the_partitioner_falls_back_and_is_refused_by_name(name, platform):
    mesh, arguments = sharded(platform, AxisType.Auto, (256,), PartitionSpec())
    assert_falls_back("cannot be split", platform, arguments, mesh)
    with pytest.raises(ValueError, match=r"call it in a jax\.shard_map"):
        lowered(attend(name), platform, arguments, mesh)


@pytest.mark.heavy
def test_a_tpu_program_never_asks_for_custom_partitioning():
    program = """
import jax, jaxpack
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
x, ids = jax.device_put((jax.numpy.ones((2, 8, 1, 1)), jax.numpy.ones((2, 8), int)), rows)
for platform in ("cpu", "tpu"):
    traced = jax.jit(jaxpack.segment_attention).trace(x, x, x, ids)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("CustomSPMDPartitioning" in text) == (platform == "cpu"), platform
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("asked", "dtype", "expected"),
    [
        ("default", jnp.float32, "default"),
        ("float32", jnp.float32, "highest"),
        ("high", jnp.float32, "highest"),
        ("highest", jnp.bfloat16, "default"),
    ],
)
@needs_triton
def test_a_precision_set_inside_the_traced_function_reaches_the_kernel(asked, dtype, expected):
    def run(*arrays):
        with jax.default_matmul_precision(asked):
            return attend("pallas")(*arrays)

    with mock.patch.object(jnp, "dot", wraps=jnp.dot) as dot:
        lowered(run, "cuda", shapes(tokens=(33,), dtype=dtype))
    assert {call.kwargs["precision"] for call in dot.call_args_list} == {expected}


@pytest.mark.heavy
def test_the_default_runs_with_jit_disabled():
    ids = np.array([1, 1, 2, 0])
    arrays = inputs((4,))
    with jax.disable_jit():
        got = with_gradients(None)(ids, *arrays)
    assert_close(got, with_gradients("dense")(ids, *arrays))


def test_a_second_derivative_is_refused_with_the_way_to_get_one():
    q, k, v, _ = inputs((4,))
    with pytest.raises(TypeError, match='implementation="dense"'):
        jax.hessian(lambda q: attend()(q, k, v, np.ones(4, np.int32)).sum())(q)


def test_attention_on_a_cpu_never_imports_pallas():
    program = """
import sys, jax, jaxpack
jax.config.update("jax_platforms", "cpu")
x = jax.numpy.ones((2, 1, 1))
jaxpack.segment_attention(x, x, x, [1, 1])
assert "jax.experimental.pallas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
