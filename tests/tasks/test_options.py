"""Each of `make_task`'s options is applied or refused, and what was left out is recorded."""

import inspect
import json
import pickle
from html.parser import HTMLParser

import pandas as pd
import pytest

import circuits
from circuits import InputError
from circuits.cli import build_parser, main
from tests.support.plain_answers import greedy, log_probability
from tests.support.small_models import byte_tokenizer, small_model

ROWS = [{"clean": f"{n} (", "corrupt": "x (", "answer": "ab", "wrong": "cd"} for n in range(12)]


@pytest.fixture
def model(small):
    return small("gpt2")


@pytest.mark.parametrize(
    "prompt", ["The sky is", "1+1=", "法国的首都是", "and/or this", "See a.csv\nnow", "It ends."]
)
def test_a_string_is_a_task_of_one_prompt(model, prompt):
    task = circuits.make_task(model, prompt)
    assert task.digest == circuits.make_task(model, [prompt]).digest
    assert task.name == repr(prompt)


@pytest.mark.parametrize(
    "text",
    [
        *("inductoin", "greater than", "IOI task", "ioi abc", " ", "données", "data/prompts"),
        *("my prompts.csv", "my prompts.cvs", "'a b.csv'", "首都.csv", "./my prompts", "~/a b"),
        *(r"C:\my data\prompts", "tests/no such file"),
    ],
)
def test_a_mistyped_name_or_a_missing_file_is_never_run_as_a_prompt(model, text):
    with pytest.raises(InputError, match="no such file"):
        circuits.make_task(model, text)


def test_n_prompts_draws_a_seeded_sample_of_rows_or_of_a_task(model):
    whole, some = circuits.make_task(model, ROWS), circuits.make_task(model, ROWS, n_prompts=5)
    assert len(set(some.clean)) == 5
    assert list(some.clean) == [prompt for prompt in whole.clean if prompt in some.clean]
    assert circuits.make_task(model, whole, n_prompts=5) == some
    assert circuits.make_task(model, ROWS, n_prompts=5, seed=1).clean != some.clean
    assert "only 12 prompts" in circuits.make_task(model, ROWS, n_prompts=13).notes[0]


@pytest.mark.parametrize(
    "options",
    [
        *({"chat": True}, {"system": "a"}, {"reply": "a"}, {"verbatim": True}),
        *({"columns": {"wrong": None}}, {"templates": "{a}"}, {"encoding": "utf-8"}),
        *({"answer": "first"}, {"only_correct": True}, {"answer": "last"}, {"n_prompts": 0}),
    ],
    ids=str,
)
def test_an_option_that_cannot_apply_is_refused(model, options):
    for task in ("induction", circuits.make_task(model, "induction")):
        with pytest.raises(InputError, match=next(iter(options)).removeprefix("n_")):
            circuits.make_task(model, task, **options)


def test_an_encoding_needs_a_file_and_a_made_task_keeps_its_start_token(model):
    with pytest.raises(InputError, match="encoding is for"):
        circuits.make_task(model, ROWS, encoding="cp1252")
    with pytest.raises(InputError, match="made with a start token"):
        circuits.make_task(model, circuits.make_task(model, ROWS), bos=False)


def test_rows_that_fail_at_any_stage_are_counted_together_and_can_be_skipped(model):
    bad = [{"answer": ""}, {"clean": "(" * 96}, {"wrong": "ab"}, {"wrong": "ac"}, {"clean": 5}]
    rows = ROWS[:2] + [ROWS[0] | change for change in bad]
    with pytest.raises(InputError, match="5 of 7 rows cannot be used") as error:
        circuits.make_task(model, rows, answer="first")
    assert len(str(error.value).splitlines()) == 7
    assert "begin alike (row 6)" in str(error.value)

    task = circuits.make_task(model, rows, answer="first", skip_bad_rows=True)

    good = circuits.make_task(model, ROWS[:2], answer="first")
    assert task.record() == good.record() | {"skipped_rows": 5}
    with pytest.raises(InputError, match="5 of 5 rows"):
        circuits.make_task(model, rows[2:], answer="first", skip_bad_rows=True)


def test_every_result_records_the_skipped_rows_even_from_the_cache(model):
    whole = circuits.make_task(model, ROWS[:4])
    task = circuits.make_task(model, [*ROWS[:4], {"clean": "a"}], skip_bad_rows=True)
    assert "skipped_rows" not in circuits.sweep(model, whole, exact=0).record()
    found = circuits.discover(model, task, steps=0, edges=3, baselines=False)
    records = [
        circuits.verify(model, "L0H0:L1H0:K", task).record(),
        circuits.sweep(model, task, exact=0).record(),
        found.graph.graph,
        circuits.evaluate_circuit(model, found, task).graph.graph,
    ]
    assert [record["skipped_rows"] for record in records] == [1] * 4


@pytest.mark.parametrize("metric", [None, "probability-difference", "kl"])
def test_only_correct_keeps_the_rows_where_the_answer_beats_the_wrong_one(model, metric):
    twin, encode = small_model("gpt2"), byte_tokenizer().encode
    rows = [
        row | {"answer": a * 2, "wrong": "mn"} for row, a in zip(ROWS, "abcdefghijkl", strict=True)
    ]
    expected = [
        row["clean"]
        for row in rows
        for ids in [[256, *encode(row["clean"])]]
        if log_probability(twin, ids, encode(row["answer"]))
        > log_probability(twin, ids, encode("mn"))
    ]
    task = circuits.make_task(model, rows, only_correct=True, metric=metric)
    assert 0 < len(expected) < len(rows)
    assert task.frame()["clean"].tolist() == expected
    assert task.record()["incorrect_rows"] == len(rows) - len(expected)


def test_without_a_wrong_answer_right_means_the_models_own_choice_at_every_token(model):
    prompt = [5, 6, 7]
    a, b = greedy(small_model("gpt2"), prompt, 2)
    answers = [[[a, b]], [[a, b + 1]], [[a + 1, b]], [a + 1, a], [a + 1]]
    rows = [{"clean": prompt, "answer": answer} for answer in answers]
    assert circuits.make_task(model, rows, only_correct=True).origins == ("row 1", "row 4")
    with pytest.raises(InputError, match="none of the prompts"):
        circuits.make_task(model, rows[-1:], only_correct=True)


def test_a_task_shows_its_prompts_and_the_users_text_stays_text(model, tmp_path):
    path = tmp_path / "<i>.jsonl"
    row = {"clean": "<b>x&", "corrupt": "<b>yz&", "answer": "</td>", "positions": {"<u>": "x"}}
    path.write_text(json.dumps(row | {"<script>": 1}))
    task = pickle.loads(pickle.dumps(circuits.make_task(model, path, verbatim=True)))
    assert task.frame().iloc[0].tolist() == [
        *("<b>x&", "<b>yz&", "</td>", "<u> [x]; END [&]"),
        *("[x] <- [z]; only in the corrupt prompt: [y]", "line 1"),
    ]
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(task._repr_html_())
    assert tags == {"div", "p", "table", "tr", "th", "td", "span", "wbr", "sub"}
    assert "<b>x<u> &" in "".join(text)


@pytest.mark.parametrize("function", [circuits.make_task, circuits.check_task])
def test_every_argument_is_documented(function):
    names = inspect.signature(function).parameters
    assert [name for name in names if f" {name}: " not in function.__doc__] == []


def test_every_command_that_takes_a_task_takes_its_flags():
    (commands,) = (a.choices for a in build_parser()._actions if isinstance(a.choices, dict))
    flags = {name: set(parser._option_string_actions) for name, parser in commands.items()}
    wanted = {"--skip-bad-rows", "--only-correct", "--answer", "--encoding", "--template"}
    assert "--task" in flags["timeline"]
    assert [name for name, has in flags.items() if "--task" in has and wanted - has] == []


def test_the_flags_reach_the_task(small_folder, tmp_path, capsys):
    path, output = tmp_path / "values.csv", tmp_path / "out.json"
    path.write_bytes("Land;Stadt\nPerú;Lima\nChad;\nMali;Bamako\n".encode("cp1252"))
    command = ["verify", str(small_folder("gpt2")), "--edge", "L0H0:L1H0:K", "--task", str(path)]
    command += ["--template", "In {land}:", "--column", "answer=stadt", "-o", str(output)]
    assert main(command) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main([*command, "--encoding", "cp1252"]) == 2
    assert "--skip-bad-rows" in capsys.readouterr().err
    assert main([*command, "--encoding", "cp1252", "--skip-bad-rows", "--answer", "first"]) == 0
    assert "Skipped 1 of 3 rows: 1 with an empty cell (line 3)" in capsys.readouterr().err
    record = json.loads(output.read_text())
    assert (record["n_prompts"], record["skipped_rows"]) == (2, 1)


def test_a_timeline_runs_long_answers_and_uneven_pairs_without_the_bad_rows(tmp_path, capsys):
    run = circuits.train(tmp_path / "run", steps=1, width=8, data="repeats")
    rows = [{"clean": [1, 2, 3, n], "corrupt": [1, 5, n], "answer": [[7, 8]]} for n in (4, 6, -1)]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    command = ["timeline", str(run.folder), "--edge", "L0H0:L1H0:V", "--skip-bad-rows"]
    assert main([*command, "--task", str(tmp_path / "t.json"), "-o", str(tmp_path / "t.csv")]) == 0
    assert "Skipped 1 of 3 rows" in capsys.readouterr().err
    expected = circuits.verify(run, "L0H0:L1H0:V", rows[:2]).effect
    assert pd.read_csv(tmp_path / "t.csv")["edge_effect"].iloc[-1] == pytest.approx(expected)


def test_a_sample_of_a_table_tokenises_only_its_own_rows(model, monkeypatch):
    rows = [{"clean": f"{n} (", "answer": "a"} for n in range(500)]
    whole, texts, locate = circuits.make_task(model, rows), set(), model.vocabulary.locate
    monkeypatch.setattr(
        model.vocabulary,
        "locate",
        lambda text, bos: texts.add(text.split()[0]) or locate(text, bos),
    )
    assert circuits.make_task(model, rows, n_prompts=4) == circuits.make_task(
        model, whole, n_prompts=4
    )
    assert len(texts) == 4


def test_rows_of_values_are_counted_as_they_were_typed(model):
    values = [{"x": x, "answer": a} for x, a in zip(["a", "b", "c", "d" * 90], "ef h", strict=True)]
    templates = ["{x} (", "{x}, that is, (", "{x}, or else ("]
    with pytest.raises(InputError, match="of 4 rows cannot be used in one template or more"):
        circuits.make_task(model, values, templates=templates)
    values[3]["x"] = "d"
    with pytest.raises(InputError, match=r"(?s)1 of 4 rows cannot be used\..*other 9 prompts"):
        circuits.make_task(model, values, templates=templates)
