import json
import re

import numpy as np
import pytest

from jaxpack import Buckets
from jaxpack.__main__ import main
from jaxpack.data import bin_pack
from jaxpack.data._waste import count_bins, waste_curve

LENGTHS = np.random.default_rng(0).lognormal(3, 1, 500).astype(int) + 1


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [1] * n}) + "\n" for n in LENGTHS))
    return str(path)


@pytest.mark.parametrize("align", [1, 12])
def test_the_stated_waste_is_that_of_real_epochs(align):
    rng = np.random.default_rng(5)
    batches = np.concatenate([rng.permutation(LENGTHS).reshape(-1, 10) for _ in range(40)])
    needed = (batches + -batches % align).sum(1)
    curve = waste_curve(LENGTHS, 10, align=align, most=4)
    assert [choice.compilations for choice in curve] == [1, 2, 3, 4]
    for choice in curve:
        slots = sum(map(choice.buckets.size_for, needed))
        assert choice.waste == pytest.approx(1 - batches.sum() / slots, abs=0.01)
        assert choice.buckets.sizes[-1] >= np.sort(LENGTHS + -LENGTHS % align)[-10:].sum()


@pytest.mark.parametrize("align", [1, 12])
def test_the_bins_that_are_counted_are_those_of_bin_pack(align):
    lengths = np.append(LENGTHS, 0)
    assert count_bins(lengths, 960, align) == len(bin_pack(lengths, capacity=960, align=align))


def test_the_fewest_buckets_that_reach_the_goal_are_saved(corpus, tmp_path, capsys):
    main(["buckets", corpus, "--max-waste", "0.15", "--save", str(tmp_path / "buckets.json")])
    printed = capsys.readouterr().out
    saved = Buckets.load(tmp_path / "buckets.json")
    table = re.findall(r"^ +\d+ +([\d.]+)% +(\[.*\])$", printed, re.MULTILINE)
    assert len(table) == 8
    assert list(saved.sizes[:-1]) == next(json.loads(s) for w, s in table if float(w) <= 15)
    assert f"Recommended: {saved}" in printed


def test_a_goal_out_of_reach_is_said(corpus, capsys):
    main(["buckets", corpus, "--max-compilations", "1"])
    assert "No choice reaches" in capsys.readouterr().out


def test_a_file_smaller_than_a_batch(tmp_path, capsys):
    (tmp_path / "two.txt").write_text("abcde\nfgh\n")
    main(["buckets", str(tmp_path / "two.txt")])
    assert "Recommended: Buckets([8])" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-size", "0"], "--batch-size must be at least 1"),
        (["--max-waste", "10"], "--max-waste must be from 0"),
        (["--save", "missing/buckets.json"], "cannot write"),
        (["--save", "corpus.jsonl"], "would overwrite"),
    ],
)
def test_bad_arguments(corpus, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["buckets", corpus, *arguments])
