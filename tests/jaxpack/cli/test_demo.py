import re
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from flax import nnx

from jaxpack.__main__ import main
from jaxpack._cli.corpus import docstrings
from jaxpack._cli.demo import baseline, packing, training
from jaxpack._cli.demo.model import LanguageModel, padded_loss
from jaxpack._cli.demo.padding import labelled_slots
from tests.processes import python


@pytest.mark.parametrize("command", [[], ["buckets"]])
def test_the_exit_status_of_a_missing_file(command):
    done = python("-m", "jaxpack", *command, "missing.txt")
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (1, 1, "")


@pytest.mark.heavy
def test_the_default_text_is_plentiful():
    assert len(docstrings()) > 1000


def test_the_whole_demo(tmp_path, capsys):
    (tmp_path / "text").write_text("abcdefgh\nab\nabc\nabc\n")
    main([str(tmp_path / "text"), "--steps", "2"])
    said = capsys.readouterr().out
    for line in (
        r"padding before\s+50.0%",
        r"padding after\s+0.0%",
        r"buckets used\s+16\n",
        r"compilations\s+1,",
        r"torch parity\s+" + ("exact" if find_spec("torch") else "not checked"),
        r"packed on full batches\s+\d+%\s+[\d,]+  [\d.]+ -> .*compilations: 1\)",
        r"sorted by length\s+\d+%",
        r"losses agree",
        r"[\d.]+x, where the tokens allow 2.\d+x: jaxpack.packed on full batches, against padded",
        r"[\d.]+x, where the tokens allow 1.\d+x: .* against sorted by length",
    ):
        assert re.search(line, said), said


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("target", "name", "match"),
    [
        (packing.jaxpack, "postprocess_packed_seqs", "round trip"),
        (training, "without_padding", "differ"),
        (baseline, "loss", "differ"),
    ],
)
def test_the_demo_notices_a_wrong_result(tmp_path, monkeypatch, target, name, match):
    right = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args: right(*args) + 1)
    (tmp_path / "text").write_text("abc\n")
    with pytest.raises(SystemExit, match=match):
        main([str(tmp_path / "text"), "--steps", "1"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("lengths", "size"),
    [([9, 2, 0, 1], 12), ([9, 9], 18), ([baseline.WIDEST_DENSE + 1, 5, 1], 140)],
)
def test_the_fast_padded_program_gives_the_stock_loss_and_gradients(lengths, size):
    mask = np.arange(max(lengths)) < np.c_[lengths]
    ids = np.random.default_rng(0).integers(20, size=mask.shape, dtype=np.int32)
    model = LanguageModel(20, max(lengths), 8, rngs=nnx.Rngs(0))
    got = nnx.jit(nnx.value_and_grad(baseline.loss))(model, ids, mask, labelled_slots(mask, size))
    expected = nnx.jit(nnx.value_and_grad(padded_loss))(model, ids, mask)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), got, expected)
