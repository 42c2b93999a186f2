"""A file that could be misread gives the right lengths, or a message that names the cause."""

import json
import tracemalloc

import pandas
import pytest

from jaxpack.__main__ import main
from jaxpack._cli import files
from jaxpack._cli.corpus import read_corpus, read_lengths

OPEN_QUOTE = 'id\ttext\n1\t"Open\n2\tmiddle\n3\tit is 5"\n4\tlast\n'
QUOTED = pandas.DataFrame({"id": [1, 2, 3], "text": ['"a" b', "a\tb", "a\nb"]})
TEXT = {"type": "text", "text": "hello"}
LENGTHS = {"holds": "lengths"}


def chat(beside=None, **message):
    return json.dumps({"messages": [{"role": "user", **message}], **(beside or {})})


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.txt", "1200\n35.0\n2.048e+03\n", LENGTHS, [1200, 35, 2048]),
        ("a.txt", "1984\nwas a year\nlike 1985\n", {}, [4, 10, 9]),
        ("a.txt", '{"a": 1}\n', {"format": "text"}, [8]),
        ("a.json", "[1200, 35.0]", {}, [1200, 35]),
        ("a.json", "[1200, 35]", LENGTHS, [1200, 35]),
        ("a.jsonl", "1200\n35\n", {}, [1200, 35]),
        ("a.json", '["ab", "é"]', {"holds": "text"}, [2, 2]),
        ("a.json", "[[1, 2.0], [], [3]]", {"holds": "ids"}, [2, 0, 1]),
        ("a.json", '[{"hash": 18446744073709551615, "length": 3}]', {}, [3]),
        ("a.json", '[{"length": 1, "score": NaN}]', {}, [1]),
        ("a.json", "[64, 64, 128, 256]", {}, [64, 64, 128, 256]),
        ("a.csv", "length\n10\n20\n30\n", {}, [10, 20, 30]),
        ("a.csv", "text,rating\nab,good\nc,average\n", {}, [2, 1]),
        ("a.csv", "id,text\n1,ab\n2,Total\n", {}, [2, 5]),
        ("a.tsv", 'title\tlength\n"Hello"\t"35"\n', {}, [35]),
        ("a.tsv", 'title\ttext\n"Hello"\tab\n', {}, [2]),
        ("a.tsv", 'id\ttext\n1\t"a\tb"\n', {}, [3]),
        ("a.csv", "title,length\nA,5\nMean,7\nB,9\n", {}, [5, 7, 9]),
        ("a.csv", "text,rating\nab,average\nc,average\n", {}, [2, 1]),
        ("a.csv", "text\nsub\ntotal\n", {}, [3, 5]),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', {}, [4, 1]),
        ("a.csv", "id,id,length\n1,2,3\n", {}, [3]),
        ("a.tsv", OPEN_QUOTE, {"quotes": "text"}, [5, 6, 8, 4]),
        ("a.tsv", OPEN_QUOTE, {"quotes": "csv"}, [23, 4]),
        ("a.tsv", 'id\ttext\n1\tit is 5"\n', {}, [8]),
        ("a.tsv", QUOTED.to_csv(sep="\t", index=False), {}, [5, 3, 3]),
        ("a.tsv", '"id"\t"text"\n1\t"ab"\n', {}, [2]),
        ("a.jsonl", chat(content=[TEXT, "ab", TEXT]), {}, [12]),
        ("a.jsonl", chat(content="ab", tool_calls=None, name="x"), {}, [2]),
        ("a.jsonl", chat({"system": "abc", "tools": "[]"}, content="ab"), {}, [5]),
    ],
)
def test_it_is_read(tmp_path, name, content, options, expected):
    (path := tmp_path / name).write_text(content, encoding="utf-8")
    assert read_lengths(path, **options)[0].tolist() == expected
    assert list(map(len, read_corpus(path, **options).sequences)) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "match"),
    [
        ("a.txt", "1200\n35\n", {}, "--holds lengths"),
        ("a", "length\n1,200\n3.5e+01\n", {"format": "text"}, "--holds lengths"),
        ("a.txt", "[5, 6]\n7 8 9\n", {}, "--holds ids"),
        ("a.txt", '{"text": "a"}\n', {}, "--format jsonl"),
        ("a.txt", "name\tlength\na\t1200\n", {}, "a table.*--format"),
        ("a.jsonl", "[1200, 35]", {}, "Give --holds"),
        ("a.jsonl", "[\n1200\n]", {}, "line 1.*--format json"),
        ("a.json", "[1200, NaN]", {}, "record 2.*whole number"),
        ("a.json", "[1200, 35,]", {}, "record 3.*not valid JSON"),
        ("a.json", "[1200 35]", {}, "record 1.*not valid JSON"),
        ("a.json", "[ ]\n", {}, "is empty"),
        ("a.json", "[1200, 35", {}, "not valid JSON"),
        ("a.json", "[1200]\n[35]", {}, "--format jsonl"),
        ("a.json", "", {}, "expected a list"),
        ("a.csv", "name,length\na,12\nb,35\nTotal,47\n", {}, "line 4 .* 'Total'"),
        ("a.csv", "name,length\nTOTAL:,47\na,12\nb,35\n", {}, "line 2 .* 'TOTAL:'"),
        ("a.csv", "length,name\n1,a\n3,b\n4,Subtotal\n9,c\n", {}, "line 4 .* 'Subtotal'"),
        ("a.csv", "name,length\na,12\nb,36\nAverage,24\nMax,36\n", {}, "line 4 .* 'Average'"),
        ("a.csv", "name,length\na,12\nb,35\nc,4\nGesamt,51\n", {}, "51 is the sum"),
        ("a.txt", "12\n35\n4\n51\n", LENGTHS, "line 4 .* 51 is the sum"),
        ("a.csv", "text,words\na b,2\nTotal,2\n", {}, "line 3 .* 'Total'"),
        ("a.json", '[{"length": 2}, {"name": "Total", "length": 2}]', {}, "record 2 .* 'Total'"),
        *[
            ("a.csv", f'length\n35\n"{number}"\n', {}, "line 3.*separator")
            for number in ("1.000", "1.200", "1,200", "1 200", "1\u202f200", "1'200", "1.200,0")
        ],
        ("a.csv", "length\n1,200\n", {}, "no number has that separator"),
        ("a.csv", "length,length\n1,2\n", {}, "several columns of that name"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", {}, "line 3 repeats the header"),
        ("a.tsv", OPEN_QUOTE, {}, "line 2 .*--quotes text"),
        ("a.tsv", 'text\n"Open\n\nit is 5"\n', {}, "line 2 .*--quotes text"),
        ("a.tsv", 'id\ttext\n1\t"Hello"\n', {}, "line 2: .*--quotes text"),
        ("a.tsv", 'id\ttext\n1\t"Hello" she said\n', {}, "line 2.*--quotes text"),
        ("a.txt", "a", {"quotes": "text"}, "only for csv and tsv"),
        ("a.jsonl", chat(content=[TEXT, {"type": "image_url"}]), {}, "'image_url', which is not"),
        ("a.jsonl", chat({"images": ["a.png"]}, content="<image>"), {}, "'images', which is not"),
        ("a.jsonl", chat(content=None, tool_calls=[{}]), {}, "tool_calls.*--tokenizer"),
        ("a.jsonl", chat(content="a", reasoning_content="b"), {}, "reasoning_content.*--tokenizer"),
        ("a.jsonl", chat({"tools": [{}]}, content="a"), {}, "tools.*--tokenizer"),
        ("a.jsonl", chat(content=None, parts=[TEXT]), {}, '"role" and "content"'),
    ],
)
def test_it_is_refused(tmp_path, name, content, options, match):
    (path := tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=match):
        read_lengths(path, **options)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_is_read_alike_wherever_a_chunk_ends(tmp_path, monkeypatch, indent):
    records = [1200, {"length": 35.0, "note": "a ], b"}, 7.0, 1e16, {"ids": [[1], []]}]
    (path := tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    for chunk in range(5, 60):
        monkeypatch.setattr(files, "_CHUNK", chunk)
        assert [x for _, x in files.read_records(path, "json", None, None)] == records


@pytest.mark.heavy
@pytest.mark.parametrize("extension", ["txt", "jsonl", "json", "csv", "tsv", "parquet"])
def test_buckets_holds_far_less_than_the_text(tmp_path, extension):
    texts = pandas.DataFrame({"text": ["x" * 20_000] * 1000})
    path = tmp_path / f"corpus.{extension}"
    if extension == "parquet":
        texts.to_parquet(path)
    elif "json" in extension:
        texts.to_json(path, orient="records", lines=extension == "jsonl")
    else:
        texts.to_csv(path, index=False, header=extension != "txt")
    tracemalloc.start()
    try:
        main(["buckets", str(path), "--max-compilations", "1", "--batch-size", "4"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000
