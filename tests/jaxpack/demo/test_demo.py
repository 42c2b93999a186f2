import re

import pytest

from jaxpack.__main__ import main
from jaxpack.demo import packing, training
from jaxpack.demo.corpus import docstrings
from tests.processes import python


@pytest.mark.parametrize("command", [[], ["buckets"]])
def test_the_exit_status_of_a_missing_file(command):
    done = python("-m", "jaxpack", *command, "missing.txt")
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (1, 1, "")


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
        r"torch parity\s+exact",
        r"packed\s+loss .* tokens/s; compile time",
        r"losses agree",
    ):
        assert re.search(line, said), said


@pytest.mark.parametrize(
    ("target", "name", "match"),
    [
        (packing.jaxpack, "postprocess_packed_seqs", "round trip"),
        (training, "packed_loss", "differ"),
    ],
)
def test_the_demo_notices_a_wrong_result(tmp_path, monkeypatch, target, name, match):
    right = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args: right(*args) + 1)
    (tmp_path / "text").write_text("abc\n")
    with pytest.raises(SystemExit, match=match):
        main([str(tmp_path / "text"), "--steps", "1"])
