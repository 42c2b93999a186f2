"""Fill a model's cache of keys and values from a layer that runs packed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_bridge.hf._call.rows import AnyLayout, to_grid


class PackedCache:
    """Stands for an empty cache in one call of a layer.

    It only notes what it is given, so a checkpoint that reruns the layer adds nothing twice.
    """

    def __init__(self, cache: Any) -> None:
        self._cache = getattr(cache, "self_attention_cache", cache)
        self._updates: list[tuple[Tensor, Tensor, tuple[Any, ...], dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self._updates.append((key, value, args, kwargs))
        return key, value

    def write(self, layout: AnyLayout, guard: Callable[[Tensor], None]) -> None:
        """Give the real cache those keys and values, padded again."""
        while self._updates:
            key, value, args, kwargs = self._updates.pop(0)
            grids = [to_grid(x.transpose(1, 2), layout) for x in (key, value)]
            for grid in grids:
                guard(grid)
            self._cache.update(*(x.transpose(1, 2) for x in grids), *args, **kwargs)
