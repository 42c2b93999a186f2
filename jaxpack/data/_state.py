"""What the stored states of `PackedBatches` and `pack_stream` share. Both are plain JSON."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxpack.data._options import Options

State = dict[str, Any]
_VERSION = 1
# A setting only where `pad_to` changes the order. Other states hold with or without `pad_to`.
CUT = "examples cut or dropped at pad_to"


def settings_of(options: Options) -> State:
    """The arguments that decide the order, other than its version and the rows of a step."""
    return {
        "shuffle": bool(options.shuffle),
        "seed": options.seed if options.shuffle else None,
        "buckets": list(options.buckets.sizes),
        "align": options.align,
        "max_segments": options.max_segments,
        "images and targets": {name: list(x.sizes) for name, x in options.image_buckets.items()},
        "overlong": options.overlong,
    }


def new_state(kind: str, options: Options, settings: State, **position: object) -> State:
    return {
        "format": kind,
        "version": _VERSION,
        "order_version": options.order_version,
        "settings": settings,
        **position,
    }


def options_for(
    state: State, kind: str, options: Options, settings: State, keys: Collection[str]
) -> Options:
    """`options` in the state's order, or an error if the state is that of other batches."""
    if not isinstance(state, Mapping) or state.get("format") != kind:
        raise ValueError(f"this is not a state of {kind}: {state!r:.100}.")
    if state.get("version") != _VERSION:
        raise ValueError(
            f"the state has version {state.get('version')!r}, but this release reads only "
            f"{_VERSION}. Upgrade jaxpack."
        )
    if missing := [key for key in ("order_version", "settings", *keys) if key not in state]:
        raise ValueError(f"the state lacks {missing}. Store it whole.")
    stored = {**state["settings"], "order_version": state["order_version"]}
    if options.names_order and options.shuffle:
        settings = {**settings, "order_version": options.order_version}
    for name, value in ({CUT: None} | settings).items():
        if stored.get(name) != value:
            raise ValueError(
                f"the state was saved with {name}={stored.get(name)!r}, but here it is {value!r}. "
                "Resume with the examples and the arguments of the run that saved it."
            )
    return options.in_order(state["order_version"])
