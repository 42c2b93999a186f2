"""Every traceable function, and its gradient, exports for CUDA and TPU with `check=False`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.jaxpack.jax.attention.interpreter import (
    assert_close,
    inputs,
    needs_triton,
    with_gradients,
)
from tests.jaxpack.jax.attention.test_choice import kernels_in, mesh_for

X = jax.ShapeDtypeStruct((2, 8, 4), jnp.float32)
TOKENS = jax.ShapeDtypeStruct((2, 8), jnp.int32)
UNCHECKED = {"check": False}
SIZED = {"capacity": 16, **UNCHECKED}
TRITON_CALLS = ("__gpu$xla.gpu.triton", "triton_kernel_call_ffi")


def layout(ids):
    return jaxpack.plan(ids > 0, align=4, **SIZED)


def columns(ids):
    return [{"input_ids": x, "attention_mask": x > 0} for x in (ids, ids[:, :5], ids[:, :3])]


def embedder(x):
    return lambda features: x[0][features["input_ids"]].sum(axis=1)


def token_embedder(x):
    return lambda features: {**features, "token_embeddings": x[0][features["input_ids"]]}


def pooler(x):
    def model(packed):
        hidden = x[0][packed["input_ids"]]
        count = len(packed["seqlens"])
        return jaxpack.segment_pool(hidden, packed["segment_ids"], num_segments=count, **UNCHECKED)

    return model


def attention_layer(x, ids):
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    return jaxpack.nn.enable_packing(layer)(x, mask=jaxpack.nn.SegmentMask(ids, causal=True))


def attention_function(x, ids):
    pytest.importorskip("flax")
    mask = jaxpack.nn.SegmentMask(ids)
    return jaxpack.nn.dot_product_attention(*[x[:, :, None]] * 3, mask=mask)


def embedding_layer(x, ids):
    nnx = pytest.importorskip("flax.nnx")
    layer = jaxpack.nn.MultimodalEmbed(10, 4, placeholder_token_id=9, rngs=nnx.Rngs(0))
    return layer(ids, x[0], **UNCHECKED)


def without_padding(x, ids, attend=jax.nn.dot_product_attention):
    def model(x):
        heads = (x @ jnp.eye(4))[:, :, None]
        return attend(heads, heads, heads, is_causal=True)

    return jaxpack.packed(model, jaxpack.plan(ids > 0, capacity=12, **UNCHECKED), argnums=0)(x)


ON_INTEGERS = {
    "plan": layout,
    "plan_shared": lambda ids: jaxpack.plan_shared(ids, ids > 0, **SIZED),
    "segment_positions": jaxpack.segment_positions,
    "segment_mask": lambda ids: jaxpack.segment_mask(ids, causal=True, window=(2, 0)),
    "segment_ids_from_cu_seqlens": lambda ids: jaxpack.segment_ids_from_cu_seqlens(ids[0], **SIZED),
    "segment_ids_from_positions": jaxpack.segment_ids_from_positions,
    "next_token_labels": lambda ids: jaxpack.next_token_labels(ids, ids),
    "merge_feature_batches": lambda ids: jaxpack.merge_feature_batches(columns(ids)),
}
ON_FLOATS = {
    "packed": without_padding,
    "attention_kernel": lambda x, ids: without_padding(
        x, ids, jaxpack.attention_kernel(jax.nn.dot_product_attention)
    ),
    "per_token": lambda x, ids: without_padding(
        x, ids, lambda heads, *_, **__: jaxpack.per_token(jnp.sort)(heads)
    ),
    "pack": lambda x, ids: jaxpack.pack(x, layout(ids)),
    "unpack": lambda x, ids: jaxpack.unpack(x.reshape(16, 4), layout(ids)),
    "segment_attention": lambda x, ids: jaxpack.segment_attention(*[x[:, :, None]] * 3, ids),
    "segment_pool": lambda x, ids: [
        jaxpack.segment_pool(x, ids, num_segments=3, mode=mode, **UNCHECKED)
        for mode in ("sum", "mean", "max", "first", "last")
    ],
    "token_log_probs": lambda x, ids: jaxpack.token_log_probs(x, x[0].T, ids, **UNCHECKED),
    "mean_loss": lambda x, ids: jaxpack.mean_loss(x[..., 0], ids, weights=None, by="sequence"),
    "loss_sum_and_count": lambda x, ids: jaxpack.loss_sum_and_count(x[..., 0], ids, weights=ids),
    "zigzag_split": lambda x, ids: jaxpack.zigzag_split(
        x.reshape(16, 4), layout(ids), parts=2, **UNCHECKED
    ),
    "zigzag_join": lambda x, ids: jaxpack.zigzag_join(x, layout(ids), parts=2, **UNCHECKED),
    "preprocess_packed_seqs": lambda x, ids: jaxpack.preprocess_packed_seqs(
        ids, x[..., 0], ids > 0, 4, **SIZED
    ),
    "postprocess_packed_seqs": lambda x, ids: jaxpack.postprocess_packed_seqs(
        x.reshape(1, 16, 4), ids[0, :2], ids[1, :3], 8, ids[0, 2:4], **UNCHECKED
    ),
    "unpad_input": lambda x, ids: jaxpack.unpad_input(x, ids > 0, ids, ids, **SIZED),
    "pad_input": lambda x, ids: jaxpack.pad_input(x[0], ids[0], 2, 8, ids[1], **UNCHECKED),
    "flatten_bn": lambda x, ids: jaxpack.flatten_bn(x),
    "merge_multimodal_embeddings": lambda x, ids: jaxpack.merge_multimodal_embeddings(
        ids, x, x[0], 9, num_embeddings=ids[0, 0], offset=ids[0, 1], **UNCHECKED
    ),
    "chunked_padded_forward": lambda x, ids: jaxpack.chunked_padded_forward(
        token_embedder(x), columns(ids)[0], mini_batch_size=1
    ),
    "embed_columns": lambda x, ids: jaxpack.embed_columns(embedder(x), columns(ids)),
    "embed_columns_padded": lambda x, ids: jaxpack.embed_columns_padded(
        token_embedder(x), columns(ids)
    ),
    "embed_columns_packed": lambda x, ids: jaxpack.embed_columns_packed(
        pooler(x), columns(ids), **SIZED
    ),
    "nn.attention": attention_layer,
    "nn.dot_product_attention": attention_function,
    "nn.MultimodalEmbed": embedding_layer,
}
each_platform = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def exported(function, platforms, *arguments, **options):
    return jax.export.export(jax.jit(function), platforms=platforms, **options)(*arguments)


def test_no_public_function_is_left_out():
    public = {name for name in jaxpack.__all__ if not inspect.isclass(getattr(jaxpack, name))}
    outside_jit = {"accumulate", "column_merging_disabled", "explain", "plan_micro_batches"}
    assert public - {*ON_INTEGERS, *ON_FLOATS} == outside_jit


@each_platform
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_a_function_of_integers_exports(name, platform):
    program = exported(ON_INTEGERS[name], [platform], TOKENS)
    assert program.platforms == (platform,)
    assert program.out_avals


@each_platform
@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_function_and_its_gradient_export(name, platform):
    program = exported(ON_FLOATS[name], [platform], X, TOKENS)
    gradient = program.vjp()
    assert gradient.platforms == (platform,)
    assert gradient.out_avals[0].shape == X.shape
    attends = name == "packed" or name.endswith("attention")
    expected = {"splash"} if platform == "tpu" and attends else set()
    for each in (program, gradient):
        assert set(kernels_in(each.mlir_module())) == expected


def test_a_checked_function_does_not_export():
    with pytest.raises(ValueError, match=r"exported program.*pass check=False"):
        exported(lambda ids: jaxpack.plan(ids, capacity=4), ["cpu"], TOKENS)


@needs_triton
def test_the_gpu_kernel_exports_by_name_once_its_check_is_waived():
    waived = [jax.export.DisabledSafetyCheck.custom_call(call) for call in TRITON_CALLS]
    arguments = (TOKENS, *inputs(TOKENS.shape))
    with jax.sharding.use_abstract_mesh(mesh_for("cuda")):
        program = exported(with_gradients("pallas"), ["cuda"], *arguments, disabled_checks=waived)
    assert kernels_in(program.mlir_module()) == ["pallas"] * 3


def test_one_export_for_every_platform_holds_splash_and_runs_here():
    arguments = (np.array([1, 1, 2, 2, 2, 0], np.int32), *inputs((6,)))
    program = exported(with_gradients(None), ["tpu", "cpu", "cuda"], *arguments)
    assert kernels_in(program.mlir_module()) == ["splash"] * 3
    assert_close(program.call(*arguments), with_gradients("dense")(*arguments))
