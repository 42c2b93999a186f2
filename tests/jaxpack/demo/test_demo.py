import json
import re

import pytest

from jaxpack.__main__ import main
from jaxpack.demo import packing, training
from jaxpack.demo.corpus import docstrings, read_sequences
from tests.processes import python

LINES = ["naïve", "a\u2028b\x0cc", " x"]
BYTES = [list(line.encode()) for line in LINES]
FORMS = {
    "plain.txt": LINES,
    "text.jsonl": [json.dumps({"text": line}, ensure_ascii=False) for line in LINES],
    "ids-without-a-suffix": [json.dumps({"input_ids": ids, "text": "?"}) for ids in BYTES],
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n \r\n"])
def test_a_bom_crlf_or_empty_lines_change_nothing(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(newline.join(["", *FORMS[name]]).encode(encoding))
    assert [ids.tolist() for ids in read_sequences(tmp_path / name)] == BYTES


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n \n", "is empty"),
        (b"caf\xe9", r"not utf-8 text \(see byte 3\)"),
        (b"a\0b", "NUL"),
        (b'{"text": "a"}\n\n{"text": ', "line 3: not JSON"),
        (b'{"body": "a"}', 'line 1: expected an object with "text" or "input_ids"'),
        (b'{"text": null}', "must be a string"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": ""}', "holds no tokens"),
        (b'{"input_ids": [1, 2.5]}', "list of ints"),
        (b'{"input_ids": [4294967301]}', "list of ints"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, match):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(SystemExit, match=match) as stopped:
        main([str(tmp_path / "data")])
    assert "\n" not in stopped.value.code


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
