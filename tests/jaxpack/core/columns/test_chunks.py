import numpy as np
import pytest

from tests.jaxpack.core.columns.backends import notes, plain

IDS = [[1, 2, 0, 0], [3, 0, 0, 0], [0, 4, 5, 0]]


def run(backend, model, features, size, task=None):
    return backend.api.chunked_padded_forward(model, features, task, size)


def test_chunks_drop_only_trailing_padding_and_are_padded_again(backend, model):
    embeddings, mask = run(backend, model, backend.text(IDS, modality="text"), 2)
    assert model.seen("input_ids") == [[[1, 2], [3, 0]], [[0, 4, 5]]]
    assert model.seen("modality") == ["text", "text"]
    assert plain(embeddings[..., 0]) == [[1, 2, 0], [3, 0, 0], [0, 4, 5]]
    assert plain(mask) == [[1, 1, 0], [1, 0, 0], [0, 1, 1]]


def test_holes_stay_and_a_chunk_of_only_padding_keeps_its_width(backend, model):
    run(backend, model, backend.text([[1, 0, 2, 0], [0, 0, 0, 0]]), 1)
    assert model.seen("input_ids") == [[[1, 0, 2]], [[0, 0, 0, 0]]]


@pytest.mark.parametrize("size", [None, 3, 99])
def test_one_chunk_is_the_batch_itself(backend, model, size):
    run(backend, model, backend.text(IDS), size)
    assert model.seen("input_ids") == [IDS]


def test_a_batch_of_no_rows_works(backend, model):
    embeddings, _ = run(backend, model, backend.text(np.zeros((0, 4))), 2)
    assert tuple(embeddings.shape) == (0, 4, 1)


@pytest.mark.parametrize("size", [0, -1])
def test_mini_batch_size_must_be_positive(backend, model, size):
    with pytest.raises(ValueError, match=f"mini_batch_size must be at least 1, got {size}"):
        run(backend, model, backend.text(IDS), size)
    with pytest.raises(ValueError, match="mini_batch_size"):
        backend.api.embed_columns_padded(model, [], size)
    assert not model.calls


def test_the_task_is_passed_only_when_there_is_one(backend, model):
    run(backend, model, backend.text(IDS), 2, "query")
    run(backend, model, backend.text(IDS), None)
    assert model.keywords == [{"task": "query"}, {"task": "query"}, {}]


@pytest.mark.parametrize(
    ("length", "expected"),
    [(2, [2, 2]), (np.array(2), [2, 2]), ([2], [[2], [2]]), ([2, 2, 2], [[2, 2], [2]])],
)
def test_every_chunk_has_the_prompt_length(backend, model, length, expected):
    run(backend, model, backend.text(IDS, prompt_length=length), 2)
    assert model.seen("prompt_length") == expected


def test_merged_columns_with_a_prompt_length_for_each_row_still_chunk(backend, model):
    backend.api.embed_columns_padded(model, [backend.text(IDS, prompt_length=[2, 2, 2])] * 2, 4)
    assert model.shapes() == [(4, 3), (2, 3)]
    assert model.seen("prompt_length") == [[2, 2, 2]] * 2


def test_query_expansion_slots_survive(backend, model):
    expansion = [[False, True, True, False], [False, False, False, False]]
    features = backend.text([[1, 0, 0, 0], [2, 3, 0, 0]], query_expansion_positions=expansion)
    run(backend, model, features, 1)
    assert model.shapes() == model.shapes("query_expansion_positions") == [(1, 3), (1, 2)]


@pytest.mark.parametrize("rows", [2, 3])
def test_position_axes_are_not_taken_for_rows(backend, model, rows):
    positions = np.arange(3 * rows * 4).reshape(3, rows, 4)
    run(backend, model, backend.text(IDS[:rows], position_ids=positions), 1)
    widths = [2, 1, 3][:rows]
    expected = [positions[:, i : i + 1, :width].tolist() for i, width in enumerate(widths)]
    assert model.seen("position_ids") == expected


def test_broadcast_positions_reach_every_chunk(backend, model):
    run(backend, model, backend.text(IDS, position_ids=[[0, 1, 2, 3]]), 2)
    assert model.seen("position_ids") == [[[0, 1]], [[0, 1, 2]]]


def test_a_batch_with_a_mask_over_pairs_keeps_its_width(backend, model):
    run(backend, model, backend.text(IDS, pair_mask=np.ones((3, 4, 4), bool)), 2)
    assert model.shapes() == [(2, 4), (1, 4)]
    assert model.shapes("pair_mask") == [(2, 4, 4), (1, 4, 4)]


def test_audio_frames_are_trimmed_only_with_their_own_mask(backend, model):
    frames = np.ones((3, 4), np.float32)
    run(backend, model, backend.text(IDS, input_values=frames), 2)
    assert model.shapes("input_values") == [(2, 4), (1, 4)]

    def listen(features):
        return {**features, "token_embeddings": features["input_values"][..., None]}

    audio = backend.features(input_values=frames, attention_mask=np.array(IDS) > 0)
    assert tuple(run(backend, listen, audio, 2)[0].shape) == (3, 3, 1)


def flattened(backend, **changes):
    entries = {
        "input_ids": [[1, 2, 3, 4, 5, 6]],
        "position_ids": [[0, 1, 0, 0, 1, 2]],
        "seq_idx": [[0, 0, 1, 2, 2, 2]],
        "cu_seq_lens_q": [0, 2, 3, 6],
        "cu_seq_lens_k": [0, 2, 3, 6],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    return backend.features(**{**entries, **changes})


def test_flattened_chunks_are_rebased(backend, model):
    embeds = np.arange(36, dtype=np.float32).reshape(1, 6, 6)
    features = flattened(backend, inputs_embeds=embeds, weight=[7, 8, 9], prompt_length=[1])
    run(backend, model, features, 2)
    assert plain(model.calls) == [
        {
            "input_ids": [[1, 2, 3]],
            "position_ids": [[0, 1, 0]],
            "seq_idx": [[0, 0, 1]],
            "cu_seq_lens_q": [0, 2, 3],
            "cu_seq_lens_k": [0, 2, 3],
            "max_length_q": 2,
            "max_length_k": 2,
            "inputs_embeds": embeds[:, :3].tolist(),
            "weight": [7, 8],
            "prompt_length": [1],
        },
        {
            "input_ids": [[4, 5, 6]],
            "position_ids": [[0, 1, 2]],
            "seq_idx": [[0, 0, 0]],
            "cu_seq_lens_q": [0, 3],
            "cu_seq_lens_k": [0, 3],
            "max_length_q": 3,
            "max_length_k": 3,
            "inputs_embeds": embeds[:, 3:].tolist(),
            "weight": [9],
            "prompt_length": [1],
        },
    ]


@pytest.mark.parametrize("shape", [(3, 1, 6), (3, 6)])
def test_flattened_chunks_leave_out_the_filler_and_cut_position_axes(backend, model, shape):
    positions = np.arange(18).reshape(shape)
    offsets = {"cu_seq_lens_q": [0, 2, 3, 4], "cu_seq_lens_k": [0, 2, 3, 4]}
    run(backend, model, flattened(backend, position_ids=positions, **offsets), 2)
    assert model.seen("input_ids") == [[[1, 2, 3]], [[4]]]
    assert model.seen("position_ids") == [positions[..., :3].tolist(), positions[..., 3:4].tolist()]


@pytest.mark.parametrize("offsets", [[1, 2, 3, 6], [0, 3, 2, 6], [0, 2, 3, 7]])
def test_wrong_offsets_are_an_error(backend, model, offsets):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        run(backend, model, flattened(backend, cu_seq_lens_q=offsets), 2)


GRID = [[1, 1, 2], [1, 2, 2], [1, 1, 1]]
PATCHES = np.arange(7.0)[:, None].tolist()
NAMES = [
    ("pixel_values", "image_grid_thw", "num_images_per_sample"),
    ("pixel_values_videos", "video_grid_thw", "num_videos_per_sample"),
]


@pytest.mark.parametrize(("pixels", "grid", "counts"), NAMES)
@pytest.mark.parametrize("is_flat", [False, True])
def test_patches_follow_their_sample(backend, model, pixels, grid, counts, is_flat):
    media = {pixels: PATCHES, grid: GRID, counts: [2, 0, 1]}
    run(backend, model, flattened(backend, **media) if is_flat else backend.text(IDS, **media), 1)
    assert model.seen(pixels) == [PATCHES[:6], None, PATCHES[6:]]
    assert model.seen(grid) == [GRID[:2], None, GRID[2:]]
    assert model.seen(counts) == [[2], [0], [1]]


def test_without_counts_each_sample_has_one_row_of_the_grid(backend, model):
    run(backend, model, backend.text(IDS, pixel_values=PATCHES, image_grid_thw=GRID), 1)
    assert model.seen("pixel_values") == [PATCHES[:2], PATCHES[2:6], PATCHES[6:]]


def test_images_without_a_grid_follow_their_sample(backend, model):
    images = PATCHES[:3]
    sizes = [[1, 1], [2, 2], [3, 3]]
    media = {"pixel_values": images, "image_sizes": sizes, "num_images_per_sample": [0, 2, 1]}
    run(backend, model, backend.text(IDS, **media), 1)
    assert model.seen("pixel_values") == [None, images[:2], images[2:]]
    assert model.seen("image_sizes") == [None, sizes[:2], sizes[2:]]


def test_images_already_padded_by_sample_are_cut_by_row(backend, model):
    media = {"pixel_values": np.ones((3, 2, 5)), "pixel_attention_mask": np.ones((3, 2), bool)}
    run(backend, model, backend.text(IDS, num_images_per_sample=[0, 2, 1], **media), 1)
    assert model.shapes("pixel_values") == [(1, 2, 5)] * 3


def test_a_grid_or_pixels_as_wide_as_the_mask_are_not_trimmed(backend, model):
    ids = [[1, 0, 0], [2, 3, 0]]
    run(backend, model, backend.text(ids, pixel_values=np.ones((2, 3, 4, 4))), 1)
    assert model.shapes() == [(1, 1), (1, 2)]
    assert model.shapes("pixel_values") == [(1, 3, 4, 4)] * 2
    model.calls.clear()
    run(backend, model, backend.text(ids, pixel_values=np.ones((6, 3)), image_grid_thw=GRID[:2]), 1)
    assert model.seen("image_grid_thw") == [GRID[:1], GRID[1:2]]
    assert model.shapes("pixel_values") == [(2, 3), (4, 3)]


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ({"num_images_per_sample": [1, 1, 2]}, r"is \[1, 1, 2\].*has 3 rows"),
        ({"num_images_per_sample": [1, 2]}, "3 samples"),
        ({"num_images_per_sample": [4, -1, 0]}, "one count for each"),
        ({"pixel_values": PATCHES[:5]}, "describes 7 patches.*has 5"),
    ],
)
def test_counts_that_do_not_add_up_are_an_error(backend, model, media, message):
    features = backend.text(IDS, **{"pixel_values": PATCHES, "image_grid_thw": GRID, **media})
    with pytest.raises(ValueError, match=message):
        run(backend, model, features, 1)
    assert not model.calls


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"pixel_values": PATCHES[:6], "image_grid_thw": GRID[:2]}, "num_images_per_sample"),
        ({"pixel_values": PATCHES, "num_images_per_sample": [1, 1, 1]}, "more rows"),
        ({"regions": PATCHES}, "regions"),
    ],
)
def test_rows_of_unknown_owners_are_never_guessed(backend, model, caplog, extra, named):
    features = backend.text(IDS, **extra)
    run(backend, model, features, 1)
    assert plain(model.calls) == [plain(features)]
    assert named in notes(caplog)[0]
