import itertools
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack import Buckets


def test_sorted_unique_and_hashable():
    assert Buckets([16, 8, 8]).sizes == (8, 16)
    assert len({Buckets([16, 8]), Buckets((8, 16))}) == 1
    assert [Buckets([8, 16]).size_for(n) for n in (0, 8, 9, 16)] == [8, 8, 16, 16]


@given(st.integers(1, 3000), st.sampled_from([0.125, 0.3]), st.sampled_from([1, 8]))
def test_geometric_bounds_the_waste(largest, waste, multiple):
    buckets = Buckets.geometric(largest, max_waste=waste, multiple=multiple)
    assert largest <= buckets.sizes[-1] < largest + multiple
    assert all(size % multiple == 0 for size in buckets.sizes)
    assert all(1 - n / buckets.size_for(n) <= waste + 1e-9 for n in range(128, largest + 1))


@settings(max_examples=200)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(1, 4))
def test_fit_wastes_as_little_as_any_choice(totals, count):
    def slots(sizes):
        return sum(map(Buckets(sizes).size_for, totals))

    others = itertools.combinations_with_replacement(set(totals), count - 1)
    fitted = Buckets.fit(totals, count=count, multiple=1)
    assert slots(fitted.sizes) == min(slots([*sizes, max(totals)]) for sizes in others)
    assert len(fitted.sizes) == min(count, len(set(totals)))


def test_version_1_is_written_and_read(tmp_path):
    stored = '{"format": "jaxpack.buckets", "version": 1, "sizes": [8, 16]}\n'
    path = tmp_path / "b"
    Buckets([8, 16]).save(path)
    assert path.read_text() == stored
    path.write_text(stored, encoding="utf-8-sig")
    assert Buckets.load(path) == Buckets([8, 16])


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("", "not JSON"),
        ("[8]", "lacks"),
        ('{"format": "jaxpack.buckets", "version": 2}', "version 2"),
        ('{"format": "jaxpack.buckets", "version": 1}', "no list"),
    ],
)
def test_a_bad_file(tmp_path, text, match):
    (tmp_path / "b").write_text(text)
    with pytest.raises(ValueError, match=match):
        Buckets.load(tmp_path / "b")


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: Buckets([]), "empty"),
        (lambda: Buckets(8), r"Try Buckets\(\[8\]\)"),
        (lambda: Buckets([0]), "at least 1"),
        (lambda: Buckets([1.5]), "must be an int"),
        (lambda: Buckets([8]).size_for(9), "9 slots are needed, but the largest bucket is 8"),
        (lambda: Buckets.geometric(64, max_waste=1), "max_waste"),
        (lambda: Buckets.fit([], count=2), "totals is empty"),
    ],
)
def test_bad_arguments(call, match):
    with pytest.raises((TypeError, ValueError), match=match):
        call()


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (
            '{"format": "jaxpack.buckets", "version": 1, "sizes": [8.0]}',
            "size 8.0, which is no int",
        ),
        ('{"format": "jaxpack.buckets", "version": 1, "sizes": [0]}', "size 0, which is no int"),
        ('{"format": "jaxpack.buckets", "version": 1, "sizes": []}', 'no list of "sizes"'),
        ('{"format": "jaxpack.buckets", "version": "1", "sizes": [8]}', r"'1'.*with save\(\)"),
        ("[" * 100_000 + "]" * 100_000, "is not JSON"),
    ],
    ids=range(5),
)
def test_an_edited_file_is_named_with_its_fault(tmp_path, text, match):
    (tmp_path / "edited.json").write_text(text)
    with pytest.raises(ValueError, match=f"edited.json.*{match}"):
        Buckets.load(tmp_path / "edited.json")


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    Buckets([8]).save(old := tmp_path / "old.json")
    monkeypatch.setattr(os, "fsync", fail)
    for path in (old, tmp_path / "new.json"):
        with pytest.raises(type(error)):
            Buckets([16]).save(path)
    assert list(tmp_path.iterdir()) == [old] and Buckets.load(old) == Buckets([8])


def test_a_save_keeps_a_link_and_the_permissions(tmp_path):
    (plain := tmp_path / "plain").touch()
    Buckets([8]).save(path := tmp_path / "buckets.json")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    Buckets([16]).save(link)
    assert link.is_symlink() and Buckets.load(path) == Buckets([16])
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_save_writes_into_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        Buckets([8]).save(pipe)
        assert '"sizes": [8]' in reader.read() and pipe.is_fifo()


def test_a_failed_save_names_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/buckets\.json"):
        Buckets([8]).save(tmp_path / "missing" / "buckets.json")
