"""What people write today."""

import jax.numpy as jnp
import numpy as np
import torch


def pack_in_one_pass(ids, labels, mask, align):
    """The per-row loop at its tightest: one pass, with the lengths read once."""
    lengths = mask.sum(1, dtype=torch.int32)
    offsets = _offsets(lengths + -lengths % align)
    bounds = offsets.tolist()
    packed, targets, positions = (x.new_zeros(bounds[-1]) for x in (ids, labels, offsets))
    counting = torch.arange(ids.shape[1] + align, dtype=torch.int32, device=ids.device)
    for row, length in enumerate(lengths.tolist()):
        start, stop = bounds[row : row + 2]
        packed[start : start + length] = ids[row, :length]
        targets[start : start + length] = labels[row, :length]
        positions[start:stop] = counting[: stop - start]
    return packed[None], positions[None], targets[None], lengths, offsets


def pack_vectorised(ids, labels, mask, align):
    """For right padding, and a width that is a multiple of `align`."""
    lengths = mask.sum(1, dtype=torch.int32)
    aligned = lengths + -lengths % align
    columns = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
    slots = (columns < aligned[:, None]).flatten().nonzero()[:, 0]
    real, ids, labels = (x.flatten().index_select(0, slots) for x in (mask, ids, labels))
    positions = (slots % len(columns)).int()
    return (ids * real)[None], positions[None], (labels * real)[None], lengths, _offsets(aligned)


def pack_with_jnp_nonzero(ids, labels, mask, align, capacity):
    lengths = mask.sum(1)
    aligned = lengths + -lengths % align
    rows, columns = jnp.nonzero(jnp.arange(ids.shape[1]) < aligned[:, None], size=capacity)
    ids, labels = (jnp.where(mask[rows, columns], x[rows, columns], 0) for x in (ids, labels))
    return ids[None], columns[None], labels[None], lengths, jnp.pad(aligned.cumsum(), (1, 0))


def restore_row_by_row(output, lengths, offsets, seq_len):
    padded = output.new_zeros(len(lengths), seq_len, *output.shape[2:])
    for row in range(len(lengths)):
        start = offsets[row].item()
        length = lengths[row].item()
        padded[row, :length] = output[0, start : start + length]
    return padded


def unpad_with_nonzero(x, mask):
    lengths = mask.sum(1, dtype=torch.int32)
    indices = mask.flatten().nonzero()[:, 0]
    return x.flatten(0, 1)[indices], indices, _offsets(lengths), lengths.max().item()


def unpad_with_gather(x, mask):
    lengths = mask.sum(1, dtype=torch.int32)
    indices = mask.flatten().nonzero()[:, 0]
    tokens = x.flatten(0, 1).gather(0, indices[:, None].expand(-1, x.shape[-1]))
    return tokens, indices, _offsets(lengths), lengths.max().item()


def pad_with_numpy(sequences):
    lengths = np.array([len(ids) for ids in sequences])
    grid = np.zeros((len(lengths), lengths.max()), np.int64)
    for row, ids in zip(grid, sequences, strict=True):
        row[: len(ids)] = ids
    return grid, np.arange(grid.shape[1]) < lengths[:, None]


def pad_by_indexing(x, indices, batch, seq_len):
    padded = x.new_zeros(batch * seq_len, *x.shape[1:])
    padded[indices] = x
    return padded.view(batch, seq_len, *x.shape[1:])


def merge_by_boolean_assignment(ids, embeds, images, placeholder):
    is_image = ids == placeholder
    rows = images.flatten(0, -2)
    if is_image.sum().item() != len(rows):
        raise ValueError("the counts differ")
    embeds[is_image] = rows
    return embeds


def _offsets(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def pack_row_by_row(ids, labels, mask, align):
    """MindSpeed-RL's method, for right padding: a loop over the rows for each result."""
    like = {"device": ids.device}
    lengths = mask.sum(1, dtype=torch.int32)
    offsets = torch.zeros(len(ids) + 1, dtype=torch.int32, **like)
    offsets[1:] = (lengths + -lengths % align).cumsum(0)
    total = offsets[-1].item()

    def copy_rows(grid):
        packed = torch.zeros(total, dtype=grid.dtype, **like)
        for row in range(len(grid)):
            start = offsets[row].item()
            length = lengths[row].item()
            packed[start : start + length] = grid[row, :length]
        return packed[None]

    positions = torch.zeros(total, dtype=torch.int32, **like)
    for row in range(len(ids)):
        start = offsets[row].item()
        stop = offsets[row + 1].item()
        positions[start:stop] = torch.arange(stop - start, dtype=torch.int32, **like)
    return copy_rows(ids), positions[None], copy_rows(labels), lengths, offsets
