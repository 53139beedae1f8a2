"""Data files as people have them."""

import json
import tracemalloc

import numpy as np
import pytest
from helpers import write

import graphopt
from graphopt.cli.batches import other_batches
from graphopt.cli.labels import labelled
from graphopt.cli.rows import Row, read_rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffgood, très\r\n\r\nbad\r\n"),
        ("a.txt", "good, très\rbad"),
        ("a.JSONL", '\ufeff{"Text": "good, très", "id": 1}\r\n\r\n{"text": "bad", "text_pair": null}'),
        ("a.json", '[\n {"text": "good, très"},\n "bad"\n]'),
        ("a.csv", 'text\n"good, très"\nbad\n'),
        ("a.csv", "\ufeffReviews 2026;;\r\n;;\r\nID; Text ;\r\n1;good, très;\r\n;;\r\n2;bad;\r\n"),
        ("a.csv", 'sep=,\nid, text\n1, "good, très"\n2, bad'),
        ("a.tsv", "label\ttext\n1\tgood, très\n0\tbad\n"),
        ("a.txt", 'Text\tLabel\r\n"good, très"\t1\r\n\t\r\nbad\t0\r\n'),
        ("a.txt", '{"text": "good, très"}\n\ufeff{"text": "bad"}'),
        ("a.csv", "Text\r\ngood, très\r\nbad\r\n"),
        ("a.csv", "Text;\n\nid;text\n1;good, très\n2;bad"),
        ("a.csv", "Text, with labels\nlabel|text\n1|good, très\n\ufeffLabel|Text\n0|bad"),
        ("a.json", '\ufeff[{"text": "good, très", "label": NaN},\r\n{"text": "bad"}]\r\n'),
        ("a.tsv", "TEXT\ngood, très\nbad\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [row[1:3] for row in read_rows(write(tmp_path / name, content))] == [("good, très", None), ("bad", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n\n", "no rows"),
        ("a.txt", "good\ntrès".encode("cp1252"), "line 2: not UTF-8"),
        ("a.xlsx", "PK", "save its rows as CSV"),
        ("a.json", "[]", "no rows"),
        ("a.json", '[\n"a",\n{"text": }]', "line 3, item 2: not JSON"),
        ("a.json", '["a"]\n["b"]', "one array"),
        ("a.json", '["a", "b"', "item 3: not JSON"),
        ("a.txt", "good".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", '{"sentence": "a"}', "line 1.*sentence"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.csv", "sentence,label\na,1", "no column named text"),
        ("a.csv", "text,label\ngood, very good,1", "line 2: 3 cells"),
        ("a.csv", 'text\na\n"open\nb\n', "line 3.*quotes"),
        ("a.csv", "text,Text\na,b", "twice"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, name, content, message):
    with pytest.raises(graphopt.DataError, match=message):
        list(read_rows(write(tmp_path / name, content)))


def test_plain_text_is_not_taken_for_a_table(tmp_path):
    lines = ["text", "a, b", "some\ttext", '"quoted"']
    assert [row.text for row in read_rows(write(tmp_path / "a.txt", "\n".join(lines)))] == lines


def numbers(labels, names):
    return [row.label for row in labelled([Row("here", "", None, x) for x in labels * 200], names)][: len(labels)]


def test_labels_are_numbers_or_names():
    assert numbers([" Bad", "GOOD ", "1.0", "FALSE", True, 0], ["bad", "good"]) == [0, 1, 1, 0, 1, 0]
    assert numbers(["-1.0", 1, None, 0], ["bad", "good"]) == [1, 0, 1, 0]
    assert numbers(["3,5", "0,125", 4, "2e0"], ["score"]) == [3.5, 0.125, 4, 2]
    assert numbers([-1, -0.5, 1], ["score"]) == [-1, -0.5, 1]
    for label, names, message in ("1,250", ["score"], "decimals or thousands"), (2, ["bad", "good"], "0 to 1"):
        with pytest.raises(graphopt.DataError, match=f"here: .*{message}"):
            numbers([label], names)


def peak_while_reading(items):
    tracemalloc.start()
    try:
        return sum(1 for _ in items), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_large_files_are_read_in_level_memory(tmp_path):
    texts, ids = [f"{n} " * 500 for n in range(2000)], np.arange(10**6).reshape(-1, 100)
    files = {
        "a.json": json.dumps(texts),
        "a.jsonl": "\n".join(map(json.dumps, texts)),
        "a.csv": "\n".join(["text", *texts]),
    }
    for name, content in files.items():
        assert [row.text for row in read_rows(write(tmp_path / name, content))] == texts
        assert peak_while_reading(read_rows(tmp_path / name))[1] < len(content) / 5
    np.savez(tmp_path / "a.npz", ids=ids)
    count, peak = peak_while_reading(other_batches(tmp_path / "a.npz", {}, 32))
    assert count == 313 and peak < ids.nbytes / 5


def test_tensors_in_any_order_and_compressed(tmp_path):
    ids = np.arange(35).reshape(7, 5)
    np.savez_compressed(path := tmp_path / "a.npz", ids=np.asfortranarray(ids), swapped=ids.astype(">i4"))
    for name in "ids", "swapped":
        np.testing.assert_array_equal(np.concatenate([x.inputs[name] for x in other_batches(path, {}, 3)]), ids)
    for arrays in {"a": ids, "b": ids[:3]}, {"a": np.array([{}, {}])}, {}:
        np.savez(path, **arrays)
        with pytest.raises(graphopt.DataError, match="cannot read"):
            list(other_batches(path, {}, 3))
