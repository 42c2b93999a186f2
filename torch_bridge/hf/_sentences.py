"""Run an unmodified SentenceTransformer with only its backbone packed.

The model's own forward still runs, so its pooling, its wrappers (autocast, DistributedDataParallel)
and the losses that decorate it (Matryoshka) all apply. For the length of a call, its first module
takes its token embeddings from a packed pass. Other threads pass by.
"""

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from jaxpack._core.columns.entries import MASK, OFFSETS, Features, Model
from jaxpack._core.columns.packed import check_packable
from torch_bridge._interop import compat
from torch_bridge._ops.columns import TORCH
from torch_bridge._ops.packing import pack, plan, unpack
from torch_bridge.hf._models import packable
from torch_bridge.hf._packed import run_packed

if TYPE_CHECKING:
    from sentence_transformers.sentence_transformer.modules import Transformer

Outputs = dict[str, Any]

_BASE_MODULE = "sentence_transformers.base.model"

# A larger pass no longer fits a CPU's cache, and gains nothing in its matrix products.
_CPU_TOKENS = 2048

_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids")
_NOT_FOR_THE_BACKBONE = {
    "all_layer_embeddings", "modality", "offset_mapping", "prompt_length", "sentence_embedding",
    "special_tokens_mask", "task", "token_embeddings",
}  # fmt: skip

_SOURCE: ContextVar[tuple[nn.Module, Callable[[Features], Outputs]] | None] = ContextVar(
    "jaxpack.token_embeddings", default=None
)
_callers: Counter[nn.Module] = Counter()
_lock = threading.Lock()


def encode(
    model: nn.Module, sentences: str | Sequence[str], *, batch_size: int = 128, **options: Any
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

    def embed(features: Features) -> Outputs:
        if OFFSETS in features:
            return type(transformer).forward(transformer, dict(features))
        _check_column(transformer, features)
        limit = _CPU_TOKENS if features[MASK].device.type == "cpu" else None
        return _run_backbone(transformer.model, [features], limit)[0]

    with _embeddings_from(transformer, embed):
        return inner.encode(sentences, batch_size=batch_size, **options)


def embed_packed(model: Model, columns: Sequence[Features]) -> list[Tensor]:
    """The sentence embeddings of each column, from one pass of the backbone over all of them."""
    if TORCH.merging_disabled(columns):
        return [model(column)["sentence_embedding"] for column in columns]
    transformer = _packable_transformer(unwrap(model))
    for column in columns:
        _check_column(transformer, column)
    # The pass waits for the model to ask, so that it runs inside the model's own wrappers.
    outputs = functools.cache(lambda: _run_backbone(transformer.model, columns, None))

    def embed(index: int, features: Features) -> Outputs:
        _check_column(transformer, features)
        for key in (MASK, *_PER_TOKEN):
            got, given = features.get(key), columns[index].get(key)
            if got is not given and (got is None or given is None or not TORCH.equal(got, given)):
                _refuse(f"{key!r} is changed or moved on its way to the first module")
        return outputs()[index]

    embeddings = []
    for index, column in enumerate(columns):
        with _embeddings_from(transformer, functools.partial(embed, index)):
            embeddings.append(model(column)["sentence_embedding"])
    return embeddings


def unwrap(model: object) -> Any:
    """The sentence-transformers model that `model` is or wraps, or None if there is none."""
    base: type | tuple[()] = getattr(sys.modules.get(_BASE_MODULE), "BaseModel", ())
    inner = model
    while isinstance(inner, nn.Module) and not isinstance(inner, base):
        if isinstance(inner, nn.DataParallel) and unwrap(inner.module) is not None:
            _refuse("DataParallel copies it into threads; use DistributedDataParallel")
        inner = compat.uncompiled(inner) or getattr(inner, "module", None)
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
    modules = library.sentence_transformer.modules
    transformer, *rest = model.children()
    if type(transformer).forward is not modules.Transformer.forward:
        _refuse(f"its first module is a {type(transformer).__name__}, not a stock Transformer")
    if transformer.backend != "torch":
        _refuse(f"its backend is {transformer.backend!r}, not 'torch'")
    packable(transformer.model)
    known = (
        *(modules.Dense, modules.Dropout, modules.LayerNorm, modules.Normalize),
        *(modules.Pooling, modules.WeightedLayerPooling),
    )
    for module in rest:
        if type(module).forward is modules.Router.forward:
            rest.extend(step for route in module.sub_modules.values() for step in route)
        elif type(module).forward not in [kind.forward for kind in known]:
            _refuse(
                f"its module {type(module).__name__} may read the embeddings of padding. "
                f"Those known not to are {', '.join(kind.__name__ for kind in known)}"
            )
    return transformer


def _check_column(transformer: "Transformer", column: Features) -> None:
    check_packable(TORCH, column)
    if unknown := column.keys() - {MASK, *_PER_TOKEN, *_NOT_FOR_THE_BACKBONE}:
        _refuse(f"only text is packed, and the features include {sorted(unknown)}")
    if "input_ids" not in column:
        _refuse("the features have no 'input_ids'")
    route = transformer.modality_config[column.get("modality", "text")]
    reads = (route["method"], route["method_output_name"], transformer.module_output_name)
    if reads != ("forward", "last_hidden_state", "token_embeddings"):
        _refuse(f"its {reads[2]} come from {reads[1]} of {reads[0]}, not from the last layer")

    # Packed, every sequence counts its positions from 0. Padded, it counts them from column 0.
    real = TORCH.to_host(column[MASK].bool())
    late_starts = (real[:, 1:] > real[:, :-1]).sum(axis=1)
    if late_starts.any():
        if (late_starts + real[:, 0] > 1).any():
            _refuse(f"{MASK!r} has holes, and closing them would move the positions")
        if not ("position_ids" in column or getattr(transformer.config, "rope_parameters", None)):
            _refuse("with absolute positions, its results on left padding depend on the batch")


def _run_backbone(
    backbone: nn.Module, columns: Sequence[Features], limit: int | None
) -> list[Outputs]:
    """The first module's outputs for each column, with zeros on padding."""
    target = packable(backbone)
    keys = [key for key in _PER_TOKEN if target.accepts(key) and any(key in c for c in columns)]
    if missing := [key for key in keys if not all(key in column for column in columns)]:
        _refuse(f"only some of the columns have {missing}")
    layouts = [plan(column[MASK]) for column in columns]
    packed = [
        pack({key: column[key] for key in keys}, layout)
        for column, layout in zip(columns, layouts, strict=True)
    ]
    tokens = {key: torch.cat([column[key] for column in packed])[None] for key in keys}
    lengths = [length for layout in layouts for length in layout.seqlens.tolist() if length]
    if not lengths:
        raise ValueError(f"{MASK!r} marks no token as real in any row. Skip this batch.")

    passes, start = [], 0
    for group in _group(lengths, limit):
        end = start + sum(group)
        output = run_packed(backbone, {k: v[:, start:end] for k, v in tokens.items()}, group)
        passes.append([output["last_hidden_state"], *(output.get("hidden_states") or ())])
        start = end
    capacities = [layout.capacity for layout in layouts]
    states = [
        torch.cat(parts, 1).squeeze(0).split(capacities) for parts in zip(*passes, strict=True)
    ]

    outputs: list[Outputs] = []
    for layout, *column_states in zip(layouts, *states, strict=True):
        last, *layers = unpack(column_states, layout)
        outputs.append({"token_embeddings": last})
        if layers:
            outputs[-1]["all_layer_embeddings"] = tuple(layers)
    return outputs


def _group(lengths: list[int], limit: int | None) -> list[list[int]]:
    """Consecutive runs of `lengths`, as few as hold about `limit` tokens each, and about equal."""
    total = sum(lengths)
    count = 1 if limit is None else max(1, round(total / limit))
    groups: list[list[int]] = [[] for _ in range(count)]
    before = 0
    for length in lengths:
        groups[(before + length // 2) * count // total].append(length)
        before += length
    return [group for group in groups if group]


@contextlib.contextmanager
def _embeddings_from(transformer: Any, source: Callable[[Features], Outputs]) -> Iterator[None]:
    """Make `transformer` add `source(features)` to its features, for this thread's calls."""
    with _lock:
        if not _callers[transformer]:
            current = getattr(transformer.forward, "__func__", None)
            if current is not type(transformer).forward:
                _refuse("the forward of its first module has been replaced")
            transformer.forward = functools.partial(_forward, transformer)
        _callers[transformer] += 1
    token = _SOURCE.set((transformer, source))
    try:
        yield
    finally:
        _SOURCE.reset(token)
        with _lock:
            _callers[transformer] -= 1
            if not _callers[transformer]:
                del _callers[transformer], transformer.forward


@torch.compiler.disable
def _forward(
    transformer: "Transformer", features: dict[str, Any], **options: Any
) -> dict[str, Any]:
    owner, source = _SOURCE.get() or (None, None)
    if source is None or owner is not transformer:
        return type(transformer).forward(transformer, features, **options)
    if unknown := options.keys() - {"task"}:
        _refuse(f"its backbone is given the options {sorted(unknown)}")
    features.update(source(features))
    return features


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The SentenceTransformer cannot run packed: {reason}. "
        "Run it padded, with its own encode or with embed_columns."
    )
