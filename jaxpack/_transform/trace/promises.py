"""`attention_kernel` and `per_token`, with which a user vouches for a block of a model.

While `packed` traces, each call becomes one operation that holds its program. That operation
survives `vmap`. Differentiating it, as a `grad` inside `packed` does, leaves the plain program.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jaxpack._core.sizes import round_up
from jaxpack._transform.trace.arguments import is_array, positions_of, read_argnums
from jaxpack._transform.trace.modules import Modules

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Shape = tuple[int, ...]


class BufferSizes(NamedTuple):
    """What a block must know of a layout, to be traced at the size of its packed buffer."""

    batch: int
    seq_len: int
    capacity: int
    devices: int


# It is part of the key of `jit`'s caches, so a trace made under it is never reused outside it.
buffers = jax.make_user_context(())
"""A `BufferSizes` for each call of `packed` that is being traced."""


class Version(NamedTuple):
    """A block traced at one shape. It takes the operands at these `places`."""

    closed: Any
    places: tuple[int, ...]

    def run(self, *operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *self.taken(operands))

    def taken(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[i] for i in self.places]


def attention_kernel(fn: FunctionT, *, token_axis: int = 1) -> FunctionT:
    """Declare that `fn(q, k, v, ...)` is softmax attention within each row.

    Under `packed`, `fn` still runs on the padded grid, but the layers around it are packed.
    Elsewhere this only calls `fn`. cuDNN, splash, Pallas' flash attention, tokamax and
    `segment_attention` need no declaration.

    >>> attend = attention_kernel(jax.nn.dot_product_attention)
    >>> attend(*[jnp.ones((2, 5, 4, 8))] * 3, is_causal=True).shape
    (2, 5, 4, 8)

    Args:
        fn: takes the queries, keys and values first, and returns the output, or a tuple that begins
            with it. Its masks and biases must not depend on those three. It has no dropout.
        token_axis: the axis of the tokens in all four arrays. Their features are the last axis.

    Returns:
        A function that takes and returns what `fn` does.

    Raises:
        ValueError: when it is called under `packed`, if the arrays do not have such shapes.
    """
    axis = operator.index(token_axis)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not buffers.value:
            return fn(*args, **kwargs)
        if len(args) < 3 or not all(map(is_array, args[:3])):
            raise ValueError("an attention_kernel takes the arrays q, k and v first, by position.")
        block = _Tracing(lambda *qkv: fn(*qkv, *args[3:], **kwargs), args[:3])
        version = block.version([x.shape for x in args[:3]])
        _check_attention([x.shape for x in (*args[:3], *version.closed.out_avals[:1])], axis)
        return block.call(_ATTENTION, version, [])

    return cast(FunctionT, call)


def _check_attention(shapes: list[Shape], axis: int) -> None:
    q, k, v, out = [*shapes, ()][:4]
    end = axis % max(len(q), 1) + 1
    is_inside = all(-len(x) <= axis and end < len(x) for x in (q, k, out))
    if not (is_inside and q[:end] == out[:end] and k[:-1] == v[:-1]):
        raise ValueError(
            f"an attention_kernel with token_axis={axis} got q {q}, k {k} and v {v}, and gave "
            f"{out}. The output must have q's axes up to the tokens, k and v must have the same "
            "axes, and the features must come last."
        )


def per_token(fn: FunctionT, *, argnums: int | Sequence[int] = 0) -> FunctionT:
    """Declare that `fn` treats each token of some arguments alone, whatever their shape.

    Under `packed`, `fn` is then traced at the size of the packed buffer. That shrinks a block
    which `packed` cannot rewrite, such as experts that sort their tokens or call a kernel.
    Elsewhere this only calls `fn`.

    >>> per_token(jnp.sort)(jnp.array([[[2, 1], [3, 4]]])).tolist()
    [[[1, 2], [3, 4]]]

    Args:
        fn: a function whose results begin with the same rows and tokens as those arguments. Any
            other result, such as a router's statistics, counts as depending on the padding.
        argnums: the positional arguments that hold tokens. Each of their arrays begins with
            `(batch, seq_len)`, or with `(batch * seq_len,)`.

    Returns:
        A function that takes and returns what `fn` does.

    Raises:
        ValueError: when it is called under `packed`, if `fn` differs from one call to the next.
    """
    numbers = read_argnums(argnums)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not buffers.value:
            return fn(*args, **kwargs)
        tokens = {i: args[i] for i in positions_of(numbers, args)}
        leaves, structure = jax.tree.flatten(tokens)

        modules = Modules(fn, {i: x for i, x in enumerate(args) if i not in tokens}, kwargs)

        def of_tokens(*arrays: Any) -> Any:
            return modules.call(jax.tree.unflatten(structure, _filled(leaves, arrays)))

        block = _Tracing(of_tokens, list(filter(is_array, leaves)))
        version = block.version([x.shape for x in block.tokens])
        # At another shape it would draw other numbers, and a second trace may use up a key.
        sizes = () if _draws(version.closed.jaxpr) else buffers.value
        smaller = [_smallest_version(block, buffer) for buffer in sizes]
        result, changes = block.call(_PER_TOKEN, version, list(filter(None, smaller)))
        modules.update(changes)
        return result

    return cast(FunctionT, call)


def _draws(jaxpr: Any) -> bool:
    """Whether it uses a random key. To hand one to a call that ignores it does not count."""
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        types = () if inner else (getattr(var.aval, "dtype", bool) for var in equation.invars)
        if any(jnp.issubdtype(x, jax.dtypes.prng_key) for x in types) or any(map(_draws, inner)):
            return True
    return False


def _smallest_version(block: "_Tracing", buffer: BufferSizes) -> Version | None:
    """A kernel or a `shard_map` refuses sizes that it cannot split, so rounder ones are tried."""
    own = [x.shape for x in block.tokens]
    options = zip(*(_packed_shapes(shape, buffer) for shape in own), strict=False)
    tried = dict.fromkeys(options)
    for shapes in tried:
        with contextlib.suppress(Exception):
            return block.version(shapes)
    try:
        if tried:
            block.version(own)
    except Exception as error:
        raise ValueError(
            "per_token calls its function several times, but a second call is not like the first. "
            "Make the layers and take the weights outside that function, or declare a module's "
            "whole method."
        ) from error
    return None


def _packed_shapes(shape: Shape, buffer: BufferSizes) -> Iterator[Shape]:
    """Ever larger shapes that hold the packed tokens. The analysis checks which axes those are."""
    batch, seq_len, capacity, devices = buffer
    if not (shape and batch * seq_len):
        return
    has_rows = len(shape) > 1 and (
        shape[0] == batch or (shape[1] == seq_len and shape[0] % seq_len)
    )
    rows = shape[0] if has_rows else batch if shape[0] % seq_len else shape[0] // seq_len
    width = shape[1] if has_rows else shape[0] // max(rows, 1)
    least = -(-capacity // batch) + max(width - seq_len, 0)
    for power in itertools.count(-1):
        if (each := round_up(least, 2 ** max(power, 0))) >= width:
            return
        if not has_rows:
            yield rows * each, *shape[1:]
        elif power < 0 and not rows % devices:
            yield devices, rows // devices * each, *shape[2:]
        else:
            yield rows, each, *shape[2:]


def _filled(leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    unread = iter(arrays)
    return [next(unread) if is_array(x) else x for x in leaves]


class _Tracing:
    """Traces a function of some arrays at several shapes, and collects what it closes over."""

    def __init__(self, fn: Callable[..., Any], tokens: Sequence[Any]) -> None:
        self.fn = fn
        self.tokens = tokens
        self._others: dict[int, Any] = {}
        self._weights: set[int] | None = None
        self._result: tuple[list[Any], Any] | None = None

    def version(self, shapes: Sequence[Shape]) -> Version:
        def flat(*arrays: Any) -> list[Any]:
            leaves, structure = jax.tree.flatten(self.fn(*arrays))
            self._result = self._result or (leaves, structure)
            if structure != self._result[1]:
                raise ValueError("the function's results change with its shape.")
            return list(filter(is_array, leaves))

        pairs = zip(self.tokens, shapes, strict=True)
        closed = jax.make_jaxpr(flat)(*(jax.typeof(x).update(shape=shape) for x, shape in pairs))
        constants = {id(x): x for x in closed.consts}
        weights = {key for key, x in constants.items() if isinstance(x, jax.Array)}
        self._weights = weights if self._weights is None else self._weights
        if not self._weights <= weights:
            raise ValueError("the function reads other weights when it is called again.")
        self._others |= constants
        count = len(self.tokens)
        places = {key: count + i for i, key in enumerate(self._others)}

        def opened(*arrays: Any) -> list[Any]:
            return jax.core.eval_jaxpr(closed.jaxpr, arrays[count:], *arrays[:count])

        types = *closed.in_avals, *map(jax.typeof, closed.consts)
        order = *range(count), *(places[id(x)] for x in closed.consts)
        return Version(jax.make_jaxpr(opened)(*types), order)

    def call(self, primitive: Primitive, version: Version, smaller: list[Version]) -> Any:
        assert self._result
        operands = *self.tokens, *self._others.values()
        outputs = _bind(primitive, operands, len(self.tokens), [version, *smaller])
        return jax.tree.unflatten(self._result[1], _filled(self._result[0], outputs))


def _bind(primitive: Primitive, operands: Any, count: int, versions: list[Version]) -> list[Any]:
    """The first `count` operands hold the tokens. The first version has their own shapes."""
    (closed, places), *smaller = versions
    options = {"jaxpr": closed, "places": places, "count": count, "smaller": tuple(smaller)}
    return primitive.bind(*operands, **options)


def _plainly(*operands: Any, jaxpr: Any, places: tuple[int, ...], **_: Any) -> list[Any]:
    return Version(jaxpr, places).run(*operands)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    varied = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def call(some: dict[int, Any]) -> list[Any]:
        return _plainly(*(some.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(call, ({i: primals[i] for i in varied},), (varied,))


def _batch(
    primitive: Primitive,
    operands: Any,
    axes: Any,
    *,
    jaxpr: Any,
    places: Any,
    count: int,
    **more: Any,
) -> tuple[list[Any], list[int]]:
    size = next(x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None)
    mapped = [0 if i < count or axis is not None else None for i, axis in enumerate(axes)]
    triples = zip(operands, axes, mapped, strict=True)
    operands = [x if to is None else batching.bdim_at_front(x, a, size) for x, a, to in triples]

    def batched(version: Version) -> Version:
        own = Version(version.closed, tuple(range(len(version.places))))
        types = version.taken(list(map(jax.typeof, operands)))
        for i, inner in enumerate(version.closed.in_avals[:count]):
            types[i] = types[i].update(shape=(size, *inner.shape))
        closed = jax.make_jaxpr(jax.vmap(own.run, tuple(version.taken(mapped))))(*types)
        return version._replace(closed=closed)

    versions = list(map(batched, (Version(jaxpr, places), *more["smaller"])))
    outputs = _bind(primitive, [jnp.asarray(x) for x in operands], count, versions)
    return outputs, [0] * len(outputs)


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_plainly)
    primitive.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
    mlir.register_lowering(primitive, mlir.lower_fun(_plainly))
    ad.primitive_jvps[primitive] = _jvp
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


_ATTENTION = _primitive("attention_kernel")
_PER_TOKEN = _primitive("per_token")
