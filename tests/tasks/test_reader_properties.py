"""Whatever is written is read back, and whatever is read gives a task or an `InputError`."""

import contextlib
import csv
import io
import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits import InputError
from circuits.tasks.batching import make_batches
from circuits.tasks.files import parse_table
from circuits.tasks.rows import read_rows
from tests.support.mutations import json_values, mutate

QUICK = settings(max_examples=120, deadline=None, derandomize=True, database=None)
ROLES = ["clean", "corrupt", "answer", "wrong"]

cell = st.text(" ,;|\t\n\"'\\{}[]=07abé巴", max_size=12).map(lambda text: f"x{text}")
rows = st.lists(st.tuples(cell, cell, cell, cell), min_size=1, max_size=4)


def read_back(name, text):
    found = read_rows(parse_table(name, text.encode(), {}), {}).rows
    return [(row.clean, row.corrupt, *row.answer, *row.wrong) for row in found]


@QUICK
@given(
    rows=rows,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    start=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    order=st.permutations(range(4)),
)
def test_any_csv_that_python_writes_is_read_back(rows, delimiter, quoting, line_end, start, order):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    writer.writerows([[row[index] for index in order] for row in [ROLES, *rows]])
    assert read_back("t.csv", start + text.getvalue()) == rows


@QUICK
@given(rows=rows, escaped=st.booleans(), indent=st.sampled_from([None, 2]))
def test_any_json_that_python_writes_is_read_back(rows, escaped, indent):
    objects = [dict(zip(ROLES, row, strict=True)) for row in rows]
    text = "\n".join(json.dumps(item, ensure_ascii=escaped, indent=indent) for item in objects)
    assert read_back("t.jsonl", text) == rows


@QUICK
@given(row=st.dictionaries(st.sampled_from([*ROLES, "correct_idx", "label"]), json_values))
def test_any_values_give_a_task_or_a_message(small, row):
    with contextlib.suppress(InputError):
        assert len(circuits.make_task(small("gpt2"), [{"clean": "a b"} | row])) == 1


def test_damaged_files_give_a_runnable_task_or_a_message(small):
    samples = {
        "t.csv": b'Title\nclean,corrupt,answer,wrong\n"a, b","a, c",d,e\nf 1,g 1,2,3\n',
        "ids.csv": b",clean,corrupted,correct_idx,incorrect_idx\n0,ab,ac,70,71\n",
        "t.jsonl": b'{"clean": "a b", "answer": ["c", "d"]}\n{"clean": [1, 2], "answer": 3}\n',
        "t.txt": "One prompt\nAnd a café\n".encode(),
    }
    model, rng, outcomes = small("gpt2"), random.Random(0), []
    for _ in range(2000):
        name = rng.choice(list(samples))
        try:
            task = circuits.make_task(model, parse_table(name, mutate(samples[name], rng), {}))
            outcomes.append(len(make_batches(model, task)) > 0)
        except InputError:
            outcomes.append(False)
    assert 200 < sum(outcomes) < 1800
