"""`token_log_probs` on four devices, against `einsum` and `log_softmax`."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxpack import token_log_probs
from tests.backends import normal
from tests.parallel import meshes
from tests.parallel.meshes import axis_types, mesh_of, placed, within

pytestmark = meshes.on_eight

ROWS = 4
TOKENS = 64
WIDTH = 16
VOCABULARY = 2048
HIDDEN = normal(0, ROWS, TOKENS, WIDTH)
KERNEL = normal(1, WIDTH, VOCABULARY)
BIAS = normal(2, VOCABULARY)
LABELS = np.random.default_rng(0).integers(0, VOCABULARY, (ROWS, TOKENS), np.int32)
LABELS[:, 1::2] = -100
ONE = {"a": 4}
TWO = {"a": 2, "b": 2}
# The mesh, and the specs of the hidden states and of the kernel.
LAYOUTS = {
    "rows": (ONE, P("a"), P()),
    "tokens": (ONE, P(None, "a"), P()),
    "vocabulary": (ONE, P(), P(None, "a")),
    "rows and width on one axis": (ONE, P("a"), P("a")),
    "rows and vocabulary on one axis": (ONE, P("a"), P(None, "a")),
    "rows and vocabulary": (TWO, P("a"), P("a", "b")),
}
BY_WIDTH = {
    "width": (ONE, P(), P("a")),
    "width of both": (ONE, P(None, None, "a"), P("a")),
    "rows and width": (TWO, P("a"), P("b")),
}
ours = functools.partial(token_log_probs, chunk_size=64, check=False)


def with_gradients(function):
    def run(labels, *floats):
        out, pull = jax.vjp(lambda hidden, *layer: function(hidden, labels, *layer), *floats)
        return out, pull(jax.tree.map(jnp.cos, out))

    return run


@with_gradients
def chunked(hidden, labels, kernel):
    return ours(hidden, kernel, labels)


def compiled(function, kind, layout):
    """The gradients are sharded as their arrays are, as an optimizer needs them."""
    sizes, of_hidden, of_kernel = layout
    mesh = mesh_of(kind, **sizes)
    arrays = placed(mesh, (LABELS, HIDDEN, KERNEL), (P(*of_hidden[:2]), of_hidden, of_kernel))
    results = arrays[0].sharding, (arrays[1].sharding, arrays[2].sharding)
    with within(mesh):
        program = jax.jit(function, out_shardings=results).lower(*arrays).compile()
        return program, program(*arrays)


def plain(kind, layout):
    tokens = (*layout[1], None, None)[:2]
    columns = (*layout[2], None, None)[1]
    spec = P(*tokens, None if columns in tokens else columns) if kind == AxisType.Explicit else None

    @with_gradients
    def whole(hidden, labels, kernel):
        logits = jnp.einsum("rtw,wv->rtv", hidden, kernel, out_sharding=spec)
        is_label = labels[..., None] == jnp.arange(VOCABULARY)[None, None]
        return jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)

    return compiled(whole, kind, layout)


@functools.cache
def on_one_device():
    return jax.jit(chunked).lower(LABELS, HIDDEN, KERNEL).compile()


@axis_types
@pytest.mark.parametrize("name", LAYOUTS | BY_WIDTH)
def test_the_work_is_split_with_few_collectives(kind, name):
    layout = (LAYOUTS | BY_WIDTH)[name]
    program, got = compiled(chunked, kind, layout)
    rival, expected = plain(kind, layout)
    chex.assert_trees_all_close(got, expected, atol=1e-4)
    used = meshes.collectives(program)
    if name == "rows and width" and kind == AxisType.Auto and jax.__version_info__ >= (0, 12):
        # Here the compiler no longer finds the all-to-all, and gathers the kernel on the way.
        assert used.total() <= 5
    elif name in BY_WIDTH:
        assert used["all-to-all"] == 2 and used.total() <= 5
    else:
        assert used.total() <= meshes.collectives(rival).total()
    # A device holds a quarter of the tokens, or of the columns, or half of each.
    shares = [(ROWS * TOKENS // n, VOCABULARY * n // 4) for n in (1, 2, 4)]
    assert any(loop_sizes(program) == {(tokens * 64, columns // 64)} for tokens, columns in shares)
    assert loop_sizes(on_one_device()) == {(ROWS * TOKENS * 64, VOCABULARY // 64)}


def loop_sizes(program):
    """The logits in one chunk, with the number of chunks."""
    text = program.as_text()
    steps = map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', text))
    shapes = re.findall(r"f32\[([\d,]+)\]\S* exponential\(", text)
    logits = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    return {(logits, count) for count in steps}


@axis_types
@pytest.mark.parametrize("name", ["tokens", "rows and vocabulary", "width"])
@pytest.mark.parametrize("vocabulary", [VOCABULARY, VOCABULARY - 2])
def test_every_option_gives_one_devices_results(kind, name, vocabulary):
    @with_gradients
    def scored(hidden, labels, kernel, bias):
        options = {"soft_cap": 9.0, "temperature": 0.7, "entropy": True, "max_labels": 33}
        return ours(hidden, kernel, labels, bias=bias, **options)

    arrays = np.minimum(LABELS, vocabulary - 1), HIDDEN, KERNEL[:, :vocabulary], BIAS[:vocabulary]
    sizes, of_hidden, of_kernel = (LAYOUTS | BY_WIDTH)[name]
    mesh = mesh_of(kind, **sizes)
    expected = jax.jit(scored)(*arrays)
    with within(mesh):
        got = jax.jit(scored)(*placed(mesh, arrays, (P(), of_hidden, of_kernel, P())))
    chex.assert_trees_all_close(got, expected, atol=1e-4)


@axis_types
def test_a_label_outside_every_shard_of_the_vocabulary_is_loud(kind):
    mesh = mesh_of(kind, a=4)
    labels = np.array([-1, 0, VOCABULARY - 1, VOCABULARY])
    arrays = placed(mesh, (HIDDEN[0, :4], KERNEL, labels), (P(), P(None, "a"), P()))
    assert np.isneginf(np.asarray(ours(*arrays))).tolist() == [True, False, False, True]


@axis_types
def test_under_vmap(kind):
    @with_gradients
    def by_row(hidden, labels, kernel):
        return jax.vmap(ours, (0, None, 0))(hidden, kernel, labels)

    program, got = compiled(by_row, kind, LAYOUTS["rows"])
    chex.assert_trees_all_close(got, on_one_device()(LABELS, HIDDEN, KERNEL), atol=1e-4)
    assert meshes.collectives(program) == {"all-reduce": 1}


@pytest.mark.parametrize("mapped", ["vmap", "shard_map"])
@pytest.mark.parametrize("layout", [(TWO, P("a", "b"), P()), (TWO, P("a"), P(None, "b"))], ids=str)
def test_with_the_rows_mapped_and_another_explicit_axis_split(mapped, layout):
    @with_gradients
    def by_row(hidden, labels, kernel):
        if mapped == "vmap":
            return jax.vmap(ours, (0, None, 0))(hidden, kernel, labels)
        specs = {"in_specs": (P("a"), P(), P("a")), "out_specs": P("a"), "axis_names": {"a"}}
        return jax.shard_map(ours, **specs)(hidden, kernel, labels)

    _, got = compiled(by_row, AxisType.Explicit, layout)
    chex.assert_trees_all_close(got, on_one_device()(LABELS, HIDDEN, KERNEL), atol=1e-4)


@pytest.mark.parametrize("name", ["rows", "rows and vocabulary"])
def test_under_the_older_partitioner(name, request):
    request.addfinalizer(lambda: jax.config.update("jax_use_shardy_partitioner", True))
    expected = on_one_device()(LABELS, HIDDEN, KERNEL)
    jax.config.update("jax_use_shardy_partitioner", False)
    _, got = compiled(chunked, AxisType.Auto, LAYOUTS[name])
    chex.assert_trees_all_close(got, expected, atol=1e-4)


@axis_types
@pytest.mark.parametrize("lowest", [-1e30, np.finfo(np.float32).min, -np.inf])
def test_the_entropy_where_a_bias_hides_whole_chunks_and_shards(kind, lowest):
    bias = np.where(np.arange(VOCABULARY) < VOCABULARY - 16, lowest, 0).astype(np.float32)
    (kernel,) = placed(mesh_of(kind, a=4), [0 * KERNEL], [P(None, "a")])
    _, entropy = ours(HIDDEN[0, :1], kernel, [VOCABULARY - 1], bias=bias, entropy=True)
    np.testing.assert_allclose(entropy, np.log(16), rtol=1e-6)


def test_a_second_derivative():
    def curvature(hidden, kernel):
        slope = jax.grad(lambda x: ours(x, kernel, LABELS).sum())
        return jax.grad(lambda x: (slope(x) ** 2).sum())(hidden)

    arrays = placed(mesh_of(AxisType.Auto, a=4), (HIDDEN, KERNEL / 8), (P("a"), P()))
    chex.assert_trees_all_close(
        jax.jit(curvature)(*arrays), curvature(HIDDEN, KERNEL / 8), atol=1e-4
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.reshape(2, -1, *x.shape[2:]),
        lambda x: x[:, :63].swapaxes(0, 1)[:, 1:],
        lambda x: x.reshape(-1, *x.shape[2:])[:255],
    ],
    ids=["a mesh axis over two axes", "uneven rows", "uneven tokens"],
)
def test_shardings_that_only_the_compiler_makes(change):
    def run(labels, hidden, kernel):
        return chunked(change(labels), change(hidden), kernel)

    mesh = mesh_of(AxisType.Auto, a=4)
    arrays = (LABELS, HIDDEN, KERNEL)
    got = jax.jit(run)(*placed(mesh, arrays, (P("a"), P("a"), P())))
    chex.assert_trees_all_close(got, run(*arrays), atol=1e-4)


def test_arrays_on_two_meshes_of_the_same_devices():
    (kernel,) = placed(mesh_of(AxisType.Auto, **TWO), [KERNEL], [P(None, "b")])
    by_row = placed(mesh_of(AxisType.Auto, rows=4), (LABELS, HIDDEN), [P("rows")] * 2)
    expected = on_one_device()(LABELS, HIDDEN, KERNEL)
    chex.assert_trees_all_close(jax.jit(chunked)(*by_row, kernel), expected, atol=1e-4)


def test_a_sharded_program_exports():
    arrays = placed(mesh_of(AxisType.Auto, a=4), (LABELS, HIDDEN, KERNEL), (P("a"), P("a"), P()))
    program = jax.export.export(jax.jit(chunked))(*arrays)
    expected = on_one_device()(LABELS, HIDDEN, KERNEL)
    chex.assert_trees_all_close(program.call(*arrays), expected, atol=1e-4)
