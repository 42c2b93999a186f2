"""Each version of the order is a stored format. If a test here fails, add a version instead.

The digests of versions 1 and 2 are the output of the first release.
"""

import hashlib
import json

import pytest

from jaxpack.data import PackedBatches, pack_stream
from jaxpack.data._order.steps import permutation
from tests.jaxpack.data.examples import ids_of, skewed_lengths


def split_mix(state, count):
    for _ in range(count):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_the_shuffle_is_split_mix_in_plain_integers():
    assert next(split_mix(0, 1)) == 0xE220A8397B1DCDAF
    state = int.from_bytes(hashlib.sha256(b"rows 7 3").digest()[:8], "little")
    keys = list(split_mix(state, 500))
    assert permutation(500, "rows", 7, 3).tolist() == sorted(range(500), key=keys.__getitem__)


def test_a_small_order_and_its_repr():
    examples = [[1] * n for n in (3, 5, 3, 2, 7, 3, 1, 2)]
    batches = PackedBatches(examples, buckets=[4, 8], seed=1, num_epochs=2, order_version=1)
    assert [ids_of(batch) for batch in batches] == [
        [3],
        [1, 0],
        [4, 6],
        [5, 2, 7],
        [1, 2],
        [4, 6],
        [0, 5, 3],
        [7],
    ]
    assert repr(batches) == (
        "PackedBatches(order_version=1, examples=8, digest='4869c876d43a6a27', buckets=[4, 8], "
        "rows=None, rank=0, num_ranks=1, seed=1, align=1, max_segments=None, images={}, "
        "overlong='error', steps=range(0, 8))"
    )


CASES = {
    "plain": {},
    "ranks": {"rows": 5, "rank": 2, "num_ranks": 7, "seed": 2**70},
    "aligned": {"align": 8, "epoch": 9},
    "few segments": {"max_segments": 4, "rows": 3},
    "some segments": {"max_segments": 7},
    "groups": {"groups": [at * at % 1009 for at in range(1500)], "overlong": "truncate"},
    "limited groups": {"groups": [at % 601 for at in range(1500)], "max_segments": 7},
    "images": {"images": {"pixels": 5, "audio": 2}, "max_segments": 12},
    "split": {"buckets": [16, 40], "overlong": "split", "rows": 4},
    "dropped": {"buckets": 40, "overlong": "drop"},
    "one example a row": {"rows": 1400},
    "image buckets": {"images": {"pixels": [1, 2, 4, 8], "audio": [1, 2]}, "rows": 3},
}
DIGESTS = {
    "plain": "23e1c0d006ba8ed5",
    "ranks": "ee4923ca4564b32e",
    "aligned": "37d68ecd361cfc9d",
    "few segments": "56c95abf7b8f2e49",
    "some segments": "eeb3050f688415c3",
    "groups": "b780a45a49829ca1",
    "limited groups": "40400c8acbf7f2a8",
    "images": "f52b49b90e433494",
    "split": "87f31a6919d0e6c2",
    "dropped": "45d3c8369faaa0ce",
    "one example a row": "369c4794ef1ba64d",
    "image buckets": "6ac5ffbd3bf28cbc",
}

SECOND_DIGESTS = {
    "plain": "adef173eb22c9ca1",
    "ranks": "0e7ea1e39cb969b0",
    "aligned": "d5095dc1725087e9",
    "few segments": "d6c0eecce4caaff4",
    "some segments": "b86a7cd57b677dc2",
    "groups": "006e0d317c429b10",
    "limited groups": "2c47f445c72b6aa4",
    "images": "da5b541d1d416995",
    "split": "2e50c2402d29e40b",
    "dropped": "a12dc04f21e3485b",
    "one example a row": "eedd03979179cc66",
    "image buckets": "5aae96f8af9ed5a9",
}

THIRD_DIGESTS = {
    "plain": "bdd209d08fb512c6",
    "ranks": "a0bc813c7be6e752",
    "aligned": "f5e9eac1e2a6c018",
    "few segments": "4a494448e2e2b99d",
    "some segments": "02655e91494ef467",
    "groups": "41ede060d8fb7205",
    "limited groups": "dd949947916201f3",
    "images": "e5f2a8a840fd75cb",
    "split": "6edcc458b6483388",
    "dropped": "ef53f8cede306297",
    "one example a row": "14816823eeb56bba",
    "image buckets": "4af9fa2362925f58",
}


def digest_of(options):
    examples = [{"input_ids": [1] * n} for n in skewed_lengths(1500, longest=80)]
    for at, example in enumerate(examples if "images" in options else []):
        example.update(pixels=[1] * (at % 4), audio=[1] * (at % 7 == 0))
    options = {"buckets": [128, 256], "num_epochs": 2, "order_version": 1, **options}
    batches = PackedBatches(examples, **options)
    kept = ("example_ids", "example_offsets", "segment_ids")
    order = [[batch[name].tolist() for name in kept if name in batch] for batch in batches]
    return hashlib.sha256(json.dumps([repr(batches), order]).encode()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_every_path_keeps_its_order(case):
    assert digest_of(CASES[case]) == DIGESTS[case]
    assert digest_of(CASES[case] | {"order_version": 2}) == SECOND_DIGESTS[case]
    assert digest_of(CASES[case] | {"order_version": 3}) == THIRD_DIGESTS[case]


def stream_digest(version):
    lengths = enumerate(skewed_lengths(900, longest=80))
    examples = [{"input_ids": [1] * n, "pixels": [1] * (at % 4)} for at, n in lengths]
    options = {"buckets": [128, 256], "max_segments": 12, "buffer_size": 200, "rows": 3}
    batches = pack_stream(examples, images={"pixels": [4, 8, 16]}, order_version=version, **options)
    order = [[batch[name].tolist() for name in ("example_ids", "pixels")] for batch in batches]
    return hashlib.sha256(json.dumps(order).encode()).hexdigest()[:16]


def test_a_stream_keeps_its_orders():
    digests = ["e5a8d84b1dcd28cc", "3525fe697e7e5d5b", "9b390d102cb9d2c3"]
    assert list(map(stream_digest, (1, 2, 3))) == digests
