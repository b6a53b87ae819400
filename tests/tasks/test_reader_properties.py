"""Whatever is written is read back, and whatever is read gives a task or an `InputError`."""

import contextlib
import csv
import gzip
import io
import json
import random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits import InputError
from circuits.tasks.batching import make_batches
from circuits.tasks.readers.files import TaskFile, parse_table
from circuits.tasks.readers.rows import read_rows
from tests.support.mutations import json_values, mutate

pytestmark = pytest.mark.filterwarnings("ignore:No answers were read")
QUICK = settings(max_examples=120, deadline=None, derandomize=True, database=None)
ROLES = ["clean", "corrupt", "answer", "wrong"]
OTHER_FIELDS = ["correct_idx", "label", "positions", "@x", "messages"]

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
@given(row=st.dictionaries(st.sampled_from([*ROLES, *OTHER_FIELDS]), json_values))
def test_any_values_give_a_task_or_a_message(small, row):
    with contextlib.suppress(InputError):
        assert len(circuits.make_task(small("gpt2"), [{"clean": "a b"} | row])) == 1


@QUICK
@given(
    document=st.dictionaries(
        st.sampled_from(["prompts", "word_idxs", "templates", "values", "answer"]),
        json_values | st.just([{"clean": "a b"}, {"clean": "c d"}]) | st.just(["{clean} e"]),
    )
)
def test_any_wrapped_values_give_a_task_or_a_message(small, document):
    with contextlib.suppress(InputError):
        assert len(circuits.make_task(small("gpt2"), document).frame()) > 0


@QUICK
@given(prompt=st.text("ab #2é.İ", min_size=2), mention=st.text("abA #2é.", min_size=1, max_size=4))
def test_a_position_covers_its_text_or_gives_a_message(small, prompt, mention):
    with contextlib.suppress(InputError):
        task = circuits.make_task(small("gpt2"), [{"clean": f"x{prompt}", "@p": f"{mention} "}])
        for _, tokens in task.positions[0] if task.positions else ():
            text = task.vocabulary.decode([task.clean[0][at] for at in tokens]).lower()
            assert text in (mention.strip().lower(), mention.rpartition("#")[0].strip().lower())


@QUICK
@given(
    pieces=st.lists(st.sampled_from(["{a}", "{ B }", "{", "}", "{{", ":", "!", "[0]", " ", "x"])),
    words=st.lists(st.text("ab{} #é", min_size=1, max_size=4), min_size=4, max_size=4),
)
def test_a_template_marks_each_value_where_it_lands_or_gives_a_message(small, pieces, words):
    values = [{"a": words[0], "b": words[1]}, {"a": words[2], "b": words[3]}]
    with contextlib.suppress(InputError):
        task = circuits.make_task(small("gpt2"), values, templates="".join(pieces))
        for row, spans in enumerate(task.positions):
            for name, tokens in spans:
                text = task.vocabulary.decode([task.clean[row][at] for at in tokens])
                assert text == values[row][name.strip("{}: ![")[0].lower()].strip()


def test_damaged_files_give_a_runnable_task_or_a_message(small):
    table = b'Title\nclean,corrupt,answer,wrong,@x\n"a, b","a, cc",d,e,a\nf 1,g 1,2,34,f\n'
    frame, workbook = pd.read_csv(io.BytesIO(table), header=1), io.BytesIO()
    frame.to_excel(workbook)
    samples = {
        "t.csv": table,
        "ids.csv": b",clean,corrupted,correct_idx,incorrect_idx\n0,ab,ac,70,71\n",
        "t.jsonl": b'{"clean": "a b", "answer": ["c", "d"]}\n{"clean": [1, 2], "answer": 3}\n',
        "t.txt": "One prompt\nAnd a café\n".encode(),
        "wrapped.json": b'{"word_idxs": {"X": 1}, "prompts": [{"clean": "ab", "answers": ["c"]}]}',
        "slots.json": b'{"templates": ["{a} b"], "values": [{"a": "c"}, {"a": 1}], "answer": "a"}',
        "t.csv.gz": gzip.compress(table, mtime=0),
        "t.xlsx": workbook.getvalue(),
        "t.parquet": frame.to_parquet(),
    }
    model, rng, outcomes = small("gpt2"), random.Random(0), []
    for _ in range(2000):
        name = rng.choice(list(samples))
        try:
            given = TaskFile(name, mutate(samples[name], rng))
            task = circuits.make_task(model, given, skip_bad_rows=rng.random() < 0.5)
            outcomes.append(len(make_batches(model, task)) > 0)
        except InputError:
            outcomes.append(False)
    assert 200 < sum(outcomes) < 1800
