"""What each function means, as plain loops over NumPy arrays. It checks no input."""

import math
from types import SimpleNamespace

import numpy as np


def plan(mask, *, capacity=None, align=1):
    batch, seq_len = mask.shape
    slots = []
    seqlens = []
    offsets = [0]
    for row in range(batch):
        columns = [column for column in range(seq_len) if mask[row, column]]
        slots += [(row * seq_len + column, row + 1, rank) for rank, column in enumerate(columns)]
        slots += [(batch * seq_len, 0, 0)] * (-len(columns) % align)
        seqlens.append(len(columns))
        offsets.append(len(slots))
    slots += [(batch * seq_len, 0, 0)] * ((capacity or 0) - len(slots))
    indices, segment_ids, positions = np.array(slots, np.int32).reshape(-1, 3).T
    return SimpleNamespace(
        indices=indices,
        segment_ids=segment_ids,
        positions=positions,
        seqlens=np.array(seqlens, np.int32),
        cu_seqlens=np.cumsum([0, *seqlens], dtype=np.int32),
        cu_seqlens_padded=np.array(offsets, np.int32),
        overflow=np.int32(0),
        batch=batch,
        seq_len=seq_len,
        capacity=len(slots),
    )


def pack(x, layout, *, fill=0):
    packed = np.full((layout.capacity, *x.shape[2:]), fill, x.dtype)
    for slot, index in enumerate(layout.indices):
        if layout.segment_ids[slot]:
            packed[slot] = x[divmod(index, layout.seq_len)]
    return packed


def unpack(x, layout, *, fill=0):
    return _spread(x, layout.indices, layout.batch, layout.seq_len, fill)


def _spread(x, indices, batch, seq_len, fill):
    padded = np.full((batch, seq_len, *x.shape[1:]), fill, x.dtype)
    for value, index in zip(x, indices, strict=True):
        if index < batch * seq_len:
            padded[divmod(index, seq_len)] = value
    return padded


def preprocess_packed_seqs(ids, labels, mask, tp_size, *, label_pad_value=0):
    layout = plan(mask, align=tp_size)
    positions = [i for size in np.diff(layout.cu_seqlens_padded) for i in range(size)]
    return (
        pack(ids, layout)[None],
        np.array([positions], np.int32),
        None if labels is None else pack(labels, layout, fill=label_pad_value)[None],
        layout.seqlens,
        layout.cu_seqlens_padded,
    )


def postprocess_packed_seqs(output, seqlens, offsets, seq_len, prompt_length=None):
    padded = np.zeros((len(seqlens), seq_len, *output.shape[2:]), output.dtype)
    for row, length in enumerate(seqlens):
        sequence = output[0, offsets[row] : offsets[row] + length]
        if prompt_length is not None:
            prompt = np.broadcast_to(prompt_length, len(seqlens))[row]
            sequence = sequence[prompt - 1 : -1]
        padded[row, : len(sequence)] = sequence
    return padded


def unpad_input(inputs, mask, position_ids=None, labels=None):
    layout = plan(mask)
    if position_ids is not None:
        grids = np.broadcast_to(position_ids, position_ids.shape[:-2] + mask.shape)
        position_ids = grids[..., mask != 0]
    labels = None if labels is None else pack(labels, layout)
    longest = int(max(layout.seqlens, default=0))
    return pack(inputs, layout), layout.indices, layout.cu_seqlens, longest, position_ids, labels


def pad_input(inputs, indices, batch, seqlen, labels=None, ignore_index=-100):
    labels = None if labels is None else _spread(labels, indices, batch, seqlen, ignore_index)
    return _spread(inputs, indices, batch, seqlen, 0), labels


def flatten_bn(x, *, concat=False):
    items = [item for batch in x for item in batch]
    return items if isinstance(x, list) and not concat else np.stack(items)


def _vectors(nested):
    if isinstance(nested, np.ndarray) and nested.ndim == 1:
        return [nested]
    return [vector for inner in nested for vector in _vectors(inner)]


def merge_multimodal_embeddings(ids, embeds, embeddings, token_ids=None, *, mask=None, **options):
    if isinstance(embeddings, dict):
        for token_id, own in embeddings.items():
            own_options = {name: by_id.get(token_id) for name, by_id in options.items()}
            embeds = merge_multimodal_embeddings(
                ids, embeds, own, token_id, mask=mask, **own_options
            )
        return embeds
    wanted = list(token_ids) if isinstance(token_ids, set) else np.ravel(token_ids).tolist()
    if (segment_ids := options.get("segment_ids")) is not None:
        merged = embeds.copy()
        for row, segment, slots in _segments(segment_ids):
            own = embeddings[row][options["embedding_segment_ids"][row] == segment]
            merged[row][[at for at in slots if ids[row][at] in wanted]] = own
        return merged
    merged = embeds.copy()
    vectors = _vectors(embeddings)[options.get("offset") or 0 :]
    for at in np.ndindex(embeds.shape[:-1]):
        if (token_ids is None or ids[at] in wanted) and (mask is None or mask[at]):
            merged[at] = vectors.pop(0)
    return merged


def _segments(segment_ids):
    """For each segment: its row, its id and its slots."""
    for row in np.ndindex(segment_ids.shape[:-1]):
        for segment in {segment for segment in segment_ids[row].tolist() if segment > 0}:
            yield row, segment, np.flatnonzero(segment_ids[row] == segment)


def segment_positions(segment_ids):
    positions = np.zeros(segment_ids.shape, np.int32)
    for row, _, slots in _segments(segment_ids):
        positions[row][slots] = range(len(slots))
    return positions


def next_token_labels(tokens, segment_ids, *, ignore_index=-100):
    labels = np.full_like(tokens, ignore_index)
    for row, _, slots in _segments(segment_ids):
        labels[row][slots[:-1]] = tokens[row][slots[1:]]
    return labels


def segment_ids_from_positions(positions):
    ids = np.ones(positions.shape, np.int32)
    for *row, slot in np.ndindex(positions.shape):
        if slot:
            restarts = positions[*row, slot] != positions[*row, slot - 1] + 1
            ids[*row, slot] = ids[*row, slot - 1] + restarts
    return ids


def segment_ids_from_cu_seqlens(cu_seqlens, *, capacity):
    ids = np.zeros(capacity, np.int32)
    for i in range(1, len(cu_seqlens)):
        ids[cu_seqlens[i - 1] : cu_seqlens[i]] = i
    return ids


def segment_pool(x, segment_ids, *, num_segments, mode="mean"):
    pooled = np.zeros(
        (*segment_ids.shape[:-1], num_segments, *x.shape[segment_ids.ndim :]), x.dtype
    )
    for row, segment, slots in _segments(segment_ids):
        own = x[row][slots]
        ends = {"first": own[0], "last": own[-1]}
        pooled[row][segment - 1] = ends[mode] if mode in ends else getattr(own, mode)(axis=0)
    return pooled


def _seen(segment_ids, causal=False, window=None, key_segment_ids=None, block_ids=None):
    """Each real query's row and slot, with the slots of the keys that it sees."""
    left, right = (math.inf, math.inf) if window is None else window
    key_ids = segment_ids if key_segment_ids is None else key_segment_ids
    blocks = np.zeros_like(segment_ids) if block_ids is None else block_ids
    for row, segment, queries in _segments(segment_ids):
        keys = np.flatnonzero(key_ids[row] == segment)
        for query in queries:
            near = keys <= query + (0 if causal else right)
            if blocks[row][query] > 0:
                near |= blocks[row][keys] == blocks[row][query]
            yield row, query, keys[near & (query - left <= keys)]


def segment_mask(segment_ids, *, key_segment_ids=None, **options):
    tokens = segment_ids.shape[-1]
    if key_segment_ids is None:
        mask = np.tile(np.eye(tokens, dtype=bool), (*segment_ids.shape[:-1], 1, 1, 1))
    else:
        mask = np.zeros((*segment_ids.shape[:-1], 1, tokens, key_segment_ids.shape[-1]), bool)
    for row, query, keys in _seen(segment_ids, key_segment_ids=key_segment_ids, **options):
        mask[row][0, query, keys] = True
    return mask


def segment_attention(q, k, v, segment_ids, *, scale=None, soft_cap=None, sinks=None, **options):
    out = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    for row, query, keys in _seen(segment_ids, **options):
        for head in range(q.shape[-2] if len(keys) else 0):
            shared = head // (q.shape[-2] // k.shape[-2])
            scores = k[row][keys, shared].astype(np.float64) @ q[row][query, head] * scale
            if soft_cap is not None:
                scores = soft_cap * np.tanh(scores / soft_cap)
            weights = np.exp(scores - scores.max())
            sunk = 0 if sinks is None else np.exp(sinks[head] - scores.max())
            out[row][query, head] = weights @ v[row][keys, shared] / (weights.sum() + sunk)
    return out


def prefixes(input_ids, mask):
    """For each real token's `(row, column)`, the ids of its row up to it."""
    return {
        (row, column): tuple(input_ids[row, : column + 1][mask[row, : column + 1]].tolist())
        for row, column in np.argwhere(mask).tolist()
    }


def zigzag_split(x, layout, *, parts):
    shards = [[] for _ in range(parts)]
    bounds = [*layout.cu_seqlens_padded, layout.capacity]
    for i in range(len(bounds) - 1):
        chunks = np.split(x[bounds[i] : bounds[i + 1]], 2 * parts)
        for rank in range(parts):
            shards[rank] += [chunks[rank], chunks[-1 - rank]]
    return np.stack([np.concatenate(shard) for shard in shards])


def zigzag_join(x, layout, *, parts):
    joined = np.zeros((layout.capacity, *x.shape[2:]), x.dtype)
    joined[zigzag_split(np.arange(layout.capacity), layout, parts=parts)] = x
    return joined
