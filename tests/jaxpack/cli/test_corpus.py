"""Reading a user's file."""

import gzip
import json

import pandas
import pytest

from jaxpack.__main__ import main
from jaxpack._cli.corpus import read_sequences

LINES = ["naïve", "a\u2028b\x0cc", " x"]
BYTES = [list(line.encode()) for line in LINES]
FORMS = {
    "plain.txt": LINES,
    "no-extension": LINES,
    "text.jsonl": [json.dumps({"text": line}, ensure_ascii=False) for line in LINES],
    "ids.ndjson": [json.dumps({"input_ids": ids, "text": "?"}) for ids in BYTES],
    "list.JSON": json.dumps([{"input_ids": [ids]} for ids in BYTES], indent=1).splitlines(),
    "text.csv": ["id,text", *(f'1,"{line}"' for line in LINES)],
    "ids.tsv": ["input_ids\tid", *(f"{ids}\t1" for ids in BYTES)],
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(name, content, *arguments):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        main(["buckets", str(tmp_path / name), "--max-compilations", "1", *arguments])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n \r\n"])
def test_a_bom_crlf_or_empty_lines_change_nothing(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(newline.join(["", *FORMS[name]]).encode(encoding))
    assert [ids.tolist() for ids in read_sequences(tmp_path / name)] == BYTES


PADDED = '{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]}\n' * 2
CHAT = '{"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "b"}]}'
TABLE = pandas.DataFrame({"input_ids": [[1, 2, 3], [4]]})


@pytest.mark.parametrize(
    ("name", "content", "arguments", "how", "counts"),
    [
        ("a.jsonl", PADDED, [], "without the padding", "2 sequences, 4 tokens"),
        ("a.csv", 'text\n"ab\ncd"\nefg\n', [], "as CSV", "2 sequences, 8 tokens"),
        ("a.jsonl.gz", gzip.compress(PADDED.encode()), [], "JSON Lines", "2 sequences, 4 tokens"),
        ("a.parquet", TABLE.to_parquet(), [], "field 'input_ids'", "2 sequences, 4 tokens"),
        ("a.jsonl", CHAT, [], "UTF-8 byte", "1 sequences, 4 tokens"),
        ("a.csv", "length\n7\n30\n", [], "file's lengths", "2 sequences, 37 tokens"),
        ("a.csv", "Length\n7.0\n3e1\n", [], "field 'Length'", "2 sequences, 37 tokens"),
        ("a.csv", "id;length\n1;7\n", ["--delimiter", ";"], "'length'", "1 sequences, 7 tokens"),
        ("a.jsonl", '{"input_ids": [5.0, 6.0]}', [], "file's ids", "1 sequences, 2 tokens"),
        ("a.jsonl", PADDED.upper(), [], "without the padding", "2 sequences, 4 tokens"),
        ("a.txt", "7\n30\n", ["--holds", "lengths"], "file's lengths", "2 sequences, 37 tokens"),
        ("a.txt", "7\n30\n", ["--holds", "text"], "UTF-8 byte", "2 sequences, 3 tokens"),
        ("a.txt", PADDED, ["--format", "jsonl"], "JSON Lines", "2 sequences, 4 tokens"),
        ("a.csv", "n\n7\n", ["--field", "n", "--holds", "lengths"], "'n'", "1 sequences, 7 tokens"),
    ],
    ids=range(14),
)
def test_it_says_how_it_read_the_file(run, name, content, arguments, how, counts):
    first, second, *_ = run(name, content, *arguments).splitlines()
    assert how in first and second.startswith(counts)


def test_a_tokenizer_counts_text_and_chats(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "user", "assistant"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(folder := tmp_path / "tokenizer")
    named = "--tokenizer", str(folder)
    assert "1 sequences, 5 tokens" in run("a.jsonl", '{"text": "a b a", "input_ids": []}', *named)
    for content, match in ((CHAT, "no chat template"), (PADDED, "needs text or messages")):
        with pytest.raises(SystemExit, match=match):
            run("a.jsonl", content, *named)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    assert "chat template.\n1 sequences, 5 tokens" in run("a.jsonl", CHAT, *named)
    in_parts = CHAT.replace('"a b"', '[{"type": "text", "text": "a b"}]')
    assert "1 sequences, 5 tokens" in run("a.jsonl", in_parts, *named)

    assert "1 sequences, 1 tokens" in run("a.jsonl", '{"messages": [{"role": "user"}]}', *named)

    tokenizer.chat_template += "{% for _ in tools or [] %} a {% endfor %}"
    tokenizer.chat_template += "{% for m in messages if 'tool_calls' in m %} b {% endfor %}"
    tokenizer.save_pretrained(folder)
    chat = json.loads(CHAT) | {"tools": json.dumps([{"name": "f"}, {"name": "g"}])}
    chat["messages"][1]["tool_calls"] = [{"name": "f"}]
    assert "1 sequences, 8 tokens" in run("a.jsonl", json.dumps(chat), *named)
    assert "1 sequences, 8 tokens" in run("a.pq", pandas.DataFrame([chat]).to_parquet(), *named)

    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content[0].text }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    with pytest.raises(SystemExit, match="template leaves out the text"):
        run("a.jsonl", in_parts, *named)
    with pytest.raises(SystemExit, match="cannot load the tokenizer"):
        run("a.jsonl", CHAT, "--tokenizer", str(tmp_path / "missing" / "folder"))


@pytest.mark.parametrize(
    ("name", "content", "match"),
    [
        ("a", None, "cannot read .*No such file"),
        ("a", b"", "is empty"),
        ("a", b"\xef\xbb\xbf\r\n \n", "is empty"),
        ("a", b"caf\xe9", "not UTF-8 text: it holds the byte 0xe9"),
        ("a.csv", "text\na".encode("utf-16"), "not UTF-8 text"),
        ("a", b"a\0b", "NUL"),
        ("a", PADDED, "seems to hold JSON.*Give --format"),
        ("a.gz", b"plain", "Not a gzipped file"),
        ("a.gz", gzip.compress(b"plain")[:-9], "ended before"),
        ("a.parquet", b"plain", "a.parquet: .*Parquet"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: .*text.* is not valid JSON"),
        ("a.json", b'[\n{"text": }]', "record 1: .* is not valid JSON"),
        ("a.json", PADDED, "give --format jsonl"),
        ("a.json", b'{"text": "a"}', "expected a list of records"),
        ("a.jsonl", "[" * 100_000, "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[[1, 2]]", "record 1: expected an object"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: expected one of .*got \['body'\]"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a"}', "line 2: no field 'text'"),
        ("a.jsonl", b'{"text": null}', "must be a string"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"text": ""}', "holds no tokens"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "list of ints .* got 2.5"),
        ("a.jsonl", b'{"input_ids": [4294967301]}', "list of ints"),
        ("a.jsonl", b'{"input_ids": [1], "attention_mask": [1, 0]}', "2 entries for 1 ids"),
        ("a.jsonl", b'{"length": -1}', "whole number .* got -1"),
        ("a.csv", "length\n3\nn/a\n", "line 3: .* got 'n/a'"),
        ("a.csv", "length\n3.5\n", "got '3.5'"),
        ("a.jsonl", b'{"messages": ["hello"]}', 'objects with "role"'),
        ("a.csv", "text\na,b\n", "line 2: 2 cells"),
        ("a.csv", 'text\n"a\n', "unexpected end of data"),
        ("a.csv", "id;text\n1;a\n", "Give --delimiter ';'"),
        ("a.csv", "id\ttext\n1\ta\n", "Give --format tsv"),
    ],
    ids=range(33),
)
def test_a_bad_file_gets_one_line(run, name, content, match):
    with pytest.raises(SystemExit, match=match) as stopped:
        run(name, content)
    assert "\n" not in stopped.value.code
