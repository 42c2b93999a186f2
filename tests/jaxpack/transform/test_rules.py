"""Every rule, against what its primitive really does."""

import inspect
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import ad_util, core
from jax._src.lax import lax as private_lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxpack
from jaxpack._transform.rules import RULES, holds, name_of, rule_for
from jaxpack._transform.rules.collectives import Collective, OnShards
from jaxpack._transform.rules.elementwise import Elementwise
from jaxpack._transform.rules.kernels import Sealed
from jaxpack._transform.rules.rule import Rule, Zeros, define
from jaxpack._transform.trace.builder import Builder
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_calls, test_layers

PICKS = np.array([5, 0, 2])
ON_INTEGERS = ("and", "or", "xor", "not", "clz", "population_count", "shift_")
FUNCTIONS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not"}


def as_complex(x):
    return lax.complex(x, 1 - x)


def windowed(start, combine):
    return lambda x: lax.reduce_window(x, start, combine, (1, 1, 3), (1, 1, 1), "SAME")


def closed_call(x):
    closed = jax.make_jaxpr(jnp.sin)(x)
    params = core.closed_call_p.get_bind_params({"call_jaxpr": closed})
    return core.closed_call_p.bind(x, **params)[0]


def by_rows(kind):
    mesh = jax.make_mesh((1,), ("rows",), (kind,), devices=jax.devices()[:1])
    return jax.NamedSharding(mesh, jax.P("rows"))


EXAMPLES = {
    "add_any": lambda x: ad_util.add_any_p.bind(x, x * x),
    "clamp": lambda x: lax.clamp(x / 2, 1 - x, x),
    "complex": lambda x: jnp.abs(as_complex(x)),
    "conj": lambda x: as_complex(x).conj().imag,
    "real": lambda x: as_complex(x).real,
    "imag": lambda x: as_complex(x).imag,
    "acosh": lambda x: lax.acosh(1 + x),
    "zeta": lambda x: lax.zeta(2 + x, x),
    "polygamma": lambda x: lax.polygamma(jnp.ones_like(x), x),
    "integer_pow": lambda x: x**3 + x**-2,
    "reduce_precision": lambda x: lax.reduce_precision(x, 8, 16),
    "select_n": lambda x: jnp.where(x > 0.5, x, -x),
    "convert_element_type": lambda x: jnp.float32(jnp.int32(9 * x)),
    "bitcast_convert_type": lambda x: jnp.signbit(x - 0.5),
    "copy": lambda x: private_lax.copy_p.bind(x),
    "name": lambda x: checkpoint_name(x, "kept"),
    "sharding_constraint": lambda x: lax.with_sharding_constraint(x, by_rows(AxisType.Auto)),
    "iota": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 2),
    "random_bits": lambda x: x * jax.random.uniform(jax.random.key(0), x.shape),
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x[..., None], (*x.shape, 2)),
    "transpose": lambda x: jnp.sin(x.transpose(2, 0, 1)).transpose(1, 2, 0),
    "squeeze": lambda x: x[..., :1].squeeze(2),
    "reshape": lambda x: x.reshape(*x.shape[:2], 2, -1),
    "stack": lambda x: jnp.stack([x, -x], 2),
    "unstack": lambda x: operator.sub(*jnp.unstack(x[..., :2], axis=2)),
    "rev": lambda x: jnp.flip(x, 2),
    "tile": lambda x: lax.tile(x[..., None], (1, 1, 2, 3)),
    "slice": lambda x: lax.slice_in_dim(x, 1, 6, 2, 2),
    "pad": lambda x: lax.pad(x, 2.0, [(0, 0, 0), (0, 0, 0), (1, -2, 1)]),
    "split": lambda x: operator.mul(*jnp.split(x, 2, 2)),
    "concatenate": lambda x: jnp.concatenate([x, -x], 2),
    "dynamic_slice": lambda x: lax.dynamic_slice_in_dim(x, jnp.int32(1), 3, 2),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice_in_dim(x, -x[..., :2], 3, 2),
    "gather": lambda x: x[..., PICKS] + jnp.take_along_axis(x, jnp.int32(7 * x[..., :3]), 2),
    "scatter": lambda x: x.at[..., PICKS].set(x[..., :3]),
    "scatter-add": lambda x: x.at[..., PICKS].add(x[..., :3]),
    "scatter-sub": lambda x: x.at[..., PICKS].subtract(x[..., :3]),
    "scatter-mul": lambda x: x.at[..., PICKS].mul(x[..., :3]),
    "scatter-min": lambda x: x.at[..., PICKS].min(x[..., :3]),
    "scatter-max": lambda x: x.at[..., PICKS].max(x[..., :3]),
    **{
        f"reduce_{f.__name__}": lambda x, f=f: f(x, 2)
        for f in (jnp.sum, jnp.prod, jnp.max, jnp.min)
    },
    "reduce_or": lambda x: (x > 0.8).any(2),
    "reduce_and": lambda x: (x > 0.2).all(2),
    "argmax": lambda x: x.argmax(2),
    "argmin": lambda x: x.argmin(2),
    **{
        name: lambda x, name=name: getattr(lax, name)(x, 2)
        for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
    },
    "reduce_window_sum": windowed(0.0, lax.add),
    "reduce_window_max": windowed(-np.inf, lax.max),
    "reduce_window_min": windowed(np.inf, lax.min),
    "sort": jnp.sort,
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "approx_top_k": lambda x: lax.approx_max_k(x, 2)[0],
    "device_put": jax.device_put,
    "optimization_barrier": lax.optimization_barrier,
    "ragged_dot_general": lambda x: lax.ragged_dot(
        x.reshape(-1, h.WIDTH), jnp.ones((2, h.WIDTH, 3)).cumsum(0), jnp.array([15, 25])
    ),
    "fft": lambda x: jnp.fft.fft(x).real,
    "dot_general": lambda x: jnp.einsum("btd,bte->btde", x, x) @ jnp.tri(h.WIDTH),
    "conv_general_dilated": lambda x: test_layers.convolved(
        {"kernel": jnp.ones((1, h.WIDTH, 2))}, x, (0, 0)
    ),
    "jit": jax.jit(lambda x: x * x),
    "closed_call": closed_call,
    "eval_jaxpr": closed_call,
    "remat2": jax.checkpoint(jnp.sin),
    "cond": lambda x: lax.cond(jnp.cos(1.0) > 0, jnp.sin, jnp.cos, x),
    "scan": lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=2)[0],
    "while": test_layers.counted_up,
    "custom_jvp_call": jax.nn.relu,
    "custom_vjp_call": test_calls.clipped_gradient,
}


def example_of(name):
    """A function of `(rows, tokens, features)` between 0 and 1, or None if this JAX has none."""
    if name in EXAMPLES:
        return EXAMPLES[name]
    function = getattr(lax, FUNCTIONS.get(name, name), None) or getattr(private_lax, name, None)
    if function is None:
        return None
    assert issubclass(RULES[name], Elementwise), f"{name} needs an entry in EXAMPLES"
    parameters = inspect.signature(function).parameters.values()
    count = sum(x.default is x.empty for x in parameters)

    def call(x):
        x = jnp.int32(9 * x) if name.startswith(ON_INTEGERS) else x
        return function(*(jnp.roll(x, by, 2) for by in range(1, count + 1)))

    return call


def holds_rule(closed, name):
    return any(holds(equation, RULES[name]) for equation in closed.eqns)


def operations(example, name):
    """Each use of the primitive, with the values of its inputs."""
    x = jax.random.uniform(jax.random.key(1), (h.ROWS, h.LENGTH, h.WIDTH), minval=0.1, maxval=0.9)
    closed = jax.make_jaxpr(example)(x)
    assert holds_rule(closed, name)
    body = Builder(rule_for).graph(closed.jaxpr).body
    values = dict(zip(body.params, [*closed.consts, x], strict=True))
    for op in body.ops:
        inputs = [values.get(each, each.constant) for each in op.inputs]
        values.update(zip(op.outputs, op.bind(*inputs), strict=True))
        if isinstance(op, Rule) and name_of(op.equation) == name:
            yield op, list(map(jnp.asarray, inputs))


def check_followed_axes(op, inputs):
    """Picking along a followed axis before the operation is the same as picking after it."""
    for axis, sources in enumerate(op.along):
        if sources and op.outputs[0].shape[axis] > 1 and any(x is not None for x in sources):
            picks = np.roll(np.arange(op.outputs[0].shape[axis]), 1)
            picks = picks if op.is_annotation else picks[:2]
            pairs = zip(inputs, sources, strict=True)
            picked = op.apply(*(x if a is None else x.take(picks, a) for x, a in pairs))
            for got, whole in zip(picked, op.bind(*inputs), strict=True):
                expected = whole.take(picks, axis)
                np.testing.assert_allclose(np.broadcast_to(got, expected.shape), expected, 1e-5)


def check_zeros(op, inputs):
    groups = {Zeros.NEVER: [], Zeros.ALL: [op.data_places], Zeros.ANY: [[0], [1]]}
    for places in groups[op.zeros]:
        given = [jnp.zeros_like(x) if i in places else x for i, x in enumerate(inputs)]
        assert not any(np.any(x) for x in op.bind(*given))


def check_linearity(op, inputs):
    if op.is_linear and all(op.inputs[i].is_float for i in op.data_places):
        others = [x * -2 if i in op.data_places else x for i, x in enumerate(inputs)]
        if op.outputs[0].is_float:
            np.testing.assert_allclose(op.bind(*others)[0], -2 * op.bind(*inputs)[0], 1e-5)


def check_bounds(op, inputs):
    rng = np.random.default_rng(0)
    varied = [i for i in op.data_places if not jnp.iscomplexobj(inputs[i])]
    varied = range(len(inputs)) if op.fills and isinstance(op, Elementwise) else varied

    def drawn(x):
        return rng.integers(-2, 3, (8, *x.shape)).astype(x.dtype)

    draws = [drawn(x) if i in varied else [x] * 8 for i, x in enumerate(inputs)]
    lows, highs = (
        [jnp.asarray(pick(draws[i], 0)) if i in varied else x for i, x in enumerate(inputs)]
        for pick in (np.min, np.max)
    )
    low, high = op.bounds(lows, highs)
    for point in zip(*draws, strict=True):
        found = np.asarray(op.bind(*point)[0])
        assert np.iscomplexobj(found) or not np.any((found < low) | (found > high))


# These need a mesh, a kernel or a declaration, and have tests of their own.
SPECIAL = {name for name, rule in RULES.items() if issubclass(rule, (Collective, OnShards, Sealed))}
SPECIAL |= {"pvary", "reshard", "custom_vmap_call", "pallas_call"}


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize("name", sorted(RULES.keys() - SPECIAL))
def test_a_rule_tells_the_truth_and_gives_the_padded_numbers(name):
    if (example := example_of(name)) is None:
        pytest.skip(f"this JAX has no {name}")
    uses = list(operations(example, name))
    assert uses or not issubclass(RULES[name], Rule)
    for op, inputs in uses:
        for check in (check_followed_axes, check_zeros, check_linearity, check_bounds):
            check(op, inputs)

    def model(w, batch):
        found = jnp.float32(example(jax.nn.sigmoid(h.embedded(w, batch))))
        return jnp.where(h.on_tokens(batch) != 0, found.reshape(h.ROWS, h.LENGTH, -1), 0)

    given = h.weights_of(), h.batch_of("holes")
    packed = jaxpack.packed(model, h.layout_of(given[1]), argnums=1)
    h.assert_close(packed(*given), jax.jit(model)(*given), 1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [("pvary", AxisType.Auto), ("reshard", AxisType.Explicit)]
)
def test_a_rule_for_meshes_gives_the_padded_numbers(name, kind):
    def model(w, x, mask):
        x = jnp.tanh(x @ w)
        x = jax.sharding.reshard(x, jax.P("rows")) if name == "reshard" else x
        return x * mask[..., None]

    def packed(w, x, mask):
        return jaxpack.packed(model, h.layout_of({"mask": h.batch_of()["mask"]}), argnums=(1, 2))(
            w, x, mask
        )

    w, batch = h.weights_of(), h.batch_of()
    given = w["a"], h.embedded(w, batch), batch["mask"]
    rows = jax.P("rows")
    on_devices = jax.shard_map(in_specs=(jax.P(), rows, rows), out_specs=rows)
    with jax.set_mesh(by_rows(kind).mesh):
        functions = map(on_devices, (packed, model)) if name == "pvary" else (packed, model)
        got, expected = (jax.jit(f).trace(*given) for f in functions)
        assert holds_rule(expected.jaxpr, name)
        h.assert_close(*(x.lower().compile()(*given) for x in (got, expected)))


def test_a_bitcast_that_adds_an_axis_has_no_rule():
    closed = jax.make_jaxpr(lambda x: lax.bitcast_convert_type(x, jnp.uint8))(jnp.ones((2, 3)))
    assert not issubclass(rule_for(closed.eqns[0]), Elementwise)


def test_a_bound_on_integers_allows_for_wrapping():
    closed = jax.make_jaxpr(lax.add)(np.int8([0]), np.int8([0]))
    (op,) = Builder(rule_for).graph(closed.jaxpr).body.ops
    low, high = op.bounds([jnp.int8([0, 0])] * 2, [jnp.int8([3, 100])] * 2)
    assert (low.tolist(), high.tolist()) == ([0, -128], [6, 127])


def test_a_rule_is_all_that_a_new_primitive_needs(monkeypatch):
    doubled = jax.extend.core.Primitive("doubled")
    doubled.def_abstract_eval(lambda x: x)
    lowering = jax.interpreters.mlir.lower_fun(lambda x: 2 * x, multiple_results=False)
    jax.interpreters.mlir.register_lowering(doubled, lowering)
    loss = h.around(lambda w, batch, x: doubled.bind(x))
    assert h.left_padded(loss) == {"doubled", "dot_general"}
    monkeypatch.setitem(RULES, "doubled", None)
    define("doubled", Elementwise, zeros=Zeros.ALL)
    assert not h.left_padded(loss)
    with pytest.raises(TypeError, match="has no attribute zero"):
        define("doubled", Elementwise, zero=Zeros.ALL)
