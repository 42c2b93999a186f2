"""The prefix tree of a batch, in which only tokens with equal inputs are shared."""

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.prefixes import find_tree, plan_on_host
from jaxpack._core.shared_layout import SharedLayout
from torch_bridge._interop.exchange import from_host, to_host


def tree_of(inputs: list[Tensor], real: np.ndarray) -> tuple[SharedLayout[np.ndarray] | None, bool]:
    """The tree or, if nothing is shared, `None`; and whether the ids alone would share more.

    Each input is `(tokens, ...)`: ids, states, and any others. The states stand for all that went
    into them, such as an image or a token type.
    """
    ids, states = inputs[:2]
    random = np.random.default_rng(0)
    keys = sum(_fingerprints(x, random).to(ids.device) for x in inputs)
    # A projector that starts at zero gives every image the same states, but not the same gradient.
    is_blank = ~states.flatten(1).any(1).to(ids.device)
    keys = torch.where(is_blank, torch.arange(len(is_blank), device=ids.device), keys)
    keys_on_host, ids_on_host = to_host(torch.stack([keys, ids.flatten().long()]))
    grid = np.zeros(real.shape, np.int64)
    grid[real] = np.unique(keys_on_host, return_inverse=True)[1]
    tree = plan_on_host(grid, real, None, check=False)
    grid[real] = ids_on_host
    could_share_more = int(find_tree(grid, real).own.sum()) < tree.capacity
    return tree if tree.capacity < real.sum() else None, could_share_more


def _fingerprints(x: Tensor, random: np.random.Generator) -> Tensor:
    """A 64-bit hash of each token's bits. Two that differ collide with a chance below 2 ** -48."""
    bits = (
        x.detach().flatten().view(torch.int16 if x.itemsize > 1 else torch.uint8).view(len(x), -1)
    )
    weights = random.integers(-(2**63), 2**63, bits.shape[1], np.int64)
    return (bits * from_host(weights, bits)).sum(1)
