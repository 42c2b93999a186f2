"""Which modules of sentence-transformers are known to leave the padding alone."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def steps(model: nn.Module, library: Any) -> Iterator[Any]:
    """Its modules, with those of a router's routes in place of the router."""
    found: list[Any] = list(model.children())
    for module in found:
        if type(module).forward is library.sentence_transformer.modules.Router.forward:
            found.extend(step for route in module.sub_modules.values() for step in route)
        else:
            yield module


def known_kinds(library: Any) -> tuple[Any, ...]:
    modules = library.sentence_transformer.modules
    return (
        *(modules.Transformer, modules.Dense, modules.Dropout, modules.LayerNorm),
        *(modules.Normalize, modules.Pooling, modules.WeightedLayerPooling),
        library.cross_encoder.modules.LogitScore,
    )


def unknown_steps(model: nn.Module, library: Any) -> list[nn.Module]:
    known = [kind.forward for kind in known_kinds(library)]
    return [x for x in steps(model, library) if type(x).forward not in known]


def reads_padding(model: nn.Module) -> bool:
    """Whether it is a `SentenceTransformer` or a `CrossEncoder` with a module that may."""
    library = sys.modules.get("sentence_transformers")
    kinds = (library.SentenceTransformer, library.CrossEncoder) if library else ()
    return isinstance(model, kinds) and bool(unknown_steps(model, library))
