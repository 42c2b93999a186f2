"""Run an unmodified SentenceTransformer with only its backbone packed.

The model's own forward still runs, so its pooling, its wrappers (autocast, DistributedDataParallel)
and the losses that decorate it (Matryoshka) all apply.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from jaxpack._core.columns.entries import MASK, OFFSETS, Features, Model
from jaxpack._core.columns.packed import check_packable
from torch_bridge._interop import compat
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge._ops.columns import TORCH
from torch_bridge.hf import _compat
from torch_bridge.hf._call.call import ModelCall
from torch_bridge.hf._call.inputs import Batch
from torch_bridge.hf._call.padding import refuse_other_sides
from torch_bridge.hf._entry import served
from torch_bridge.hf._model.packable import Packable, packable, refuse_long_positions
from torch_bridge.hf._model.sentences import known_kinds, steps, unknown_steps
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import routed

if TYPE_CHECKING:
    from sentence_transformers.sentence_transformer.modules import Transformer

_BASE_MODULE = "sentence_transformers.base.model"
# A larger pass no longer fits a CPU's cache, which costs MiniLM about a seventh of its speed.
_CPU_TOKENS = 2048
_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids")
_NOT_FOR_THE_BACKBONE = {
    "all_layer_embeddings", "modality", "offset_mapping", "prompt_length", "sentence_embedding",
    "special_tokens_mask", "task", "token_embeddings",
}  # fmt: skip


def encode(
    model: nn.Module,
    sentences: str | Sequence[str],
    *,
    batch_size: int = 128,
    implementation: Implementation | None = None,
    **options: Any,
) -> Any:
    """Embed sentences as `model.encode` does, without computing on padding.

    >>> from sentence_transformers import SentenceTransformer  # doctest: +SKIP
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")  # doctest: +SKIP
    >>> encode(model, ["Short.", "A much longer sentence."]).shape  # doctest: +SKIP
    (2, 384)

    Args:
        model: a `SentenceTransformer` on text.
        sentences: a string, or a list of them.
        batch_size: how many are tokenised and pooled at a time.
        implementation: the attention kernel, as in `segment_attention`.
        **options: the other keywords of `model.encode`.

    Returns:
        What `model.encode(sentences, **options)` returns: by default a `(sentences, dim)` array.

    Raises:
        ValueError: if an option or a module would give other numbers packed.
        TypeError: if `model` is not a `SentenceTransformer`.
    """
    inner = unwrap(model)
    transformer = _packable_transformer(model if inner is None else inner)
    if options.get("pool") is not None or isinstance(options.get("device"), list):
        raise ValueError(
            "pool, or a list as device, sends the work to other processes, which would run it "
            "padded. Give one device, or call this function in each process."
        )
    if options.get("output_value", "sentence_embedding") is None:
        raise ValueError(
            "output_value=None returns the embeddings of padding too, which are never computed. "
            "Ask for 'sentence_embedding' or 'token_embeddings'."
        )

    target = packable(transformer.model)
    choices = PackingOptions(implementation).check(target)

    def serve(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if OFFSETS in inputs:
            with routed(target.padded_routes):
                return forward(**inputs)
        _check_column({k: x for k, x in inputs.items() if torch.is_tensor(x)})
        is_whole = not inputs[MASK].is_cpu or _compat.gathers_weights(target.model)
        parts = [inputs] if is_whole else _in_passes(inputs)
        passes = [_run(target, part, choices, forward) for part in parts]
        return passes[0] if len(passes) == 1 else compat.pytree().tree_map(_joined, *passes)

    with served(target, serve):
        return inner.encode(sentences, batch_size=batch_size, **options)


def embed_packed(model: Model, columns: Sequence[Features]) -> list[Tensor]:
    """The sentence embeddings of each column, from one pass of the backbone over all of them."""
    if TORCH.merging_disabled(columns):
        return [model(column)["sentence_embedding"] for column in columns]
    transformer = _packable_transformer(unwrap(model))
    for column in columns:
        _check_column(column)
    target = packable(transformer.model)
    keys = [key for key in _PER_TOKEN if any(key in c for c in columns)]
    if missing := [key for key in keys if not all(key in column for column in columns)]:
        _refuse(f"only some of the columns have {missing}")
    outputs: list[Any] = []

    # The pass waits for the model to ask, so that it runs inside the model's own wrappers.
    def serve(index: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        for key in (MASK, *keys):
            got = inputs.get(key)
            given = columns[index][key]
            if got is None and not target.accepts(key):
                continue
            if got is not given and (got is None or not TORCH.equal(got, given)):
                _refuse(f"{key!r} is changed or moved on its way to the backbone")
        if not outputs:
            used = [key for key in (MASK, *keys) if inputs.get(key) is not None]
            merged = {key: _stacked([column[key] for column in columns]) for key in used}
            outputs.append(_run(target, inputs | merged, PackingOptions(), forward))
        start = sum(len(column[MASK]) for column in columns[:index])
        rows, width = columns[index][MASK].shape
        return compat.pytree().tree_map(
            lambda x: x[start : start + rows, : width if x.ndim == 3 else None], outputs[0]
        )

    embeddings = []
    for index, column in enumerate(columns):
        with served(target, functools.partial(serve, index)):
            embeddings.append(model(column)["sentence_embedding"])
    return embeddings


def _run(
    target: Packable, inputs: dict[str, Any], options: PackingOptions, forward: Callable[..., Any]
) -> Any:
    """The backbone's output, of which the modules after it read only the real tokens' states."""
    if target.accepts("use_cache"):
        inputs = inputs | {"use_cache": False}
    batch = Batch(target, inputs)
    refuse_other_sides(batch)
    refuse_long_positions(target.max_positions, batch.real.shape[1])
    return ModelCall(batch, options).run(forward)


def _in_passes(inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Runs of rows with about `_CPU_TOKENS` real tokens each."""
    mask = inputs[MASK]
    ends = mask.sum(1).cumsum(0)
    count = max(1, round(int(ends[-1]) / _CPU_TOKENS))
    _, sizes = ((ends - 1).clamp(min=0) * count // ends[-1].clamp(min=1)).unique(return_counts=True)
    grids = {
        name: x.split(sizes.tolist()) for name, x in inputs.items() if name in (MASK, *_PER_TOKEN)
    }
    for parts in zip(*grids.values(), strict=True):
        yield inputs | dict(zip(grids, parts, strict=True))


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


def _stacked(grids: list[Tensor]) -> Tensor:
    width = max(grid.shape[1] for grid in grids)
    return torch.cat([nn.functional.pad(grid, (0, width - grid.shape[1])) for grid in grids])


def backbones(model: object) -> list[nn.Module]:
    """The transformers models in a `SentenceTransformer` or a `CrossEncoder`; else none."""
    inner = unwrap(model)
    library = sys.modules.get("sentence_transformers")
    if inner is None or library is None:
        return []
    if not isinstance(inner, library.SentenceTransformer | library.CrossEncoder):
        raise TypeError(
            f"model must be a SentenceTransformer or a CrossEncoder, got {type(inner).__name__}."
        )
    return [module.model for module in _transformers(inner, library)]


def unwrap(model: object) -> Any:
    """The sentence-transformers model that `model` is or wraps, or None if there is none."""
    base: type | tuple[()] = getattr(sys.modules.get(_BASE_MODULE), "BaseModel", ())
    inner = model
    while isinstance(inner, nn.Module) and not isinstance(inner, base):
        if isinstance(inner, nn.DataParallel) and unwrap(inner.module) is not None:
            _refuse("DataParallel copies it into threads; use DistributedDataParallel")
        inner = _compat.uncompiled(inner) or getattr(inner, "module", None)
    return inner if isinstance(inner, base) else None


def _packable_transformer(model: object) -> "Transformer":
    """The first module of `model`, once every module is known to give the same numbers packed."""
    library = sys.modules.get("sentence_transformers")
    if (
        library is None
        or unwrap(model) is None
        or not isinstance(model, library.SentenceTransformer)
    ):
        raise TypeError(
            f"model must be a SentenceTransformer, got {type(model).__name__}. Load it with "
            "sentence-transformers 6.3 or later, or use its own encode or embed_columns_padded."
        )
    transformer = next(model.children())
    if not isinstance(transformer, library.sentence_transformer.modules.Transformer):
        _refuse(f"its first module is a {type(transformer).__name__}, not a stock Transformer")
    _transformers(model, library)
    if "forward" in vars(transformer):
        _refuse("the forward of its first module has been replaced")
    route = transformer.modality_config["text"]
    reads = (route["method"], route["method_output_name"], transformer.module_output_name)
    if reads != ("forward", "last_hidden_state", "token_embeddings"):
        _refuse(f"its {reads[2]} come from {reads[1]} of {reads[0]}, not from the last layer")
    return transformer


def _transformers(model: nn.Module, library: Any) -> list["Transformer"]:
    """The modules that hold a backbone, once no other is known to read its output on padding."""
    for module in unknown_steps(model, library):
        known = ", ".join(kind.__name__ for kind in known_kinds(library)[1:])
        _refuse(
            f"its module {type(module).__name__} may read the embeddings of padding. "
            f"Those known not to are {known}"
        )
    forward = library.sentence_transformer.modules.Transformer.forward
    found = [x for x in steps(model, library) if type(x).forward is forward]
    for module in found:
        if module.backend != "torch":
            _refuse(f"its backend is {module.backend!r}, not 'torch'")
    return found


def _check_column(column: Features) -> None:
    check_packable(TORCH, column)
    if unknown := column.keys() - {MASK, *_PER_TOKEN, *_NOT_FOR_THE_BACKBONE}:
        _refuse(f"only text is packed, and the features include {sorted(unknown)}")
    if "input_ids" not in column:
        _refuse("the features have no 'input_ids'")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The SentenceTransformer cannot run packed: {reason}. "
        "Run it padded, with its own encode or with embed_columns."
    )
