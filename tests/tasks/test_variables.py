"""A variable's donor is its prompt with one thing changed, wherever the task came from."""

import csv
import json
import pickle
from pathlib import Path

import pandas as pd
import pytest

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.tasks.positions import token_names
from tests.support.plain_answers import log_probability
from tests.support.small_models import CONTEXT, small_model

CASES = Path(__file__).parents[1] / "fixtures" / "tasks"
ROWS = [
    {
        "clean": f"{a} and {b}: {a} to",
        "answer": b,
        "variables": {"order": f"{b} and {a}: {a} to", "IO": f"{a} and Zoe: {a} to"},
        "labels": {"IO": b, "age": age},
    }
    for a, b, age in [("Ann", "Bob", 7), ("Eve", "Kim", 31), ("Bob", "Al", 12)]
]


@pytest.fixture(scope="module")
def model(small):
    return small("gpt2")


def donors(task, name):
    return task.frame()[f"variable:{name}"].str.rstrip().tolist()


def test_json_csv_and_what_pandas_writes_give_the_same_variables_and_labels(model, tmp_path):
    task = circuits.make_task(model, ROWS)
    assert task.variable_names == ("order", "IO")
    assert donors(task, "IO") == [
        "Ann and Zoe: Ann to",
        "Eve and Zoe: Eve to",
        "Bob and Zoe: Bob to",
    ]
    assert task.labels == {"IO": ("Bob", "Kim", "Al"), "age": (7, 31, 12)}
    assert (task.corrupt, task.notes, task.donor_answers("IO")) == (None, (), None)

    flat = pd.json_normalize(ROWS)
    typed = flat.set_axis(
        ["clean", "answer", "Variable: order", "variable:IO", "label:IO", "Label:age"], axis=1
    )
    for frame in (pd.DataFrame(ROWS), flat, typed):
        frame.to_csv(path := tmp_path / "task.csv")
        same = circuits.make_task(model, path)
        assert (same.digest, same.variables_digest) == (task.digest, task.variables_digest)
    bare = circuits.make_task(model, ROWS, columns={"variables": None, "labels": None})
    assert (bare.digest, bare.variable_names, bare.labels) == (task.digest, (), {})
    assert bare.variables_digest != task.variables_digest


def test_a_donor_may_have_its_own_answer_which_follows_the_options(model):
    rows = [
        row | {"variables": {"IO": {"prompt": f"{n}: to", "answer": "Zoe"}}}
        for n, row in enumerate(ROWS)
    ]
    assert circuits.make_task(model, rows).frame()["variable:IO:answer"].tolist() == ["Zoe"] * 3
    whole = circuits.make_task(model, rows)
    for task in (rows, whole):
        first = circuits.make_task(model, task, answer="first")
        assert first.frame()["variable:IO:answer"].tolist() == ["Z"] * 3
    assert circuits.make_task(model, whole, metric="next-token").donor_answers("IO") is None


def test_variables_and_labels_follow_their_rows(model):
    task = pickle.loads(pickle.dumps(circuits.make_task(model, ROWS)))
    part = task.take([2, 0])
    assert part.frame().equals(task.frame().iloc[[2, 0]].reset_index(drop=True))
    assert hash(part) != hash(task)


def test_a_donor_is_run_as_a_corrupt_pair_and_the_clean_rows_answer_is_kept(model):
    paired = circuits.make_task(model, ROWS).with_donor(" io ")
    encode, twin = model.vocabulary.encode, small_model("gpt2")
    expected = [
        log_probability(twin, encode(row["variables"]["IO"] + " "), encode(row["answer"], False))
        for row in ROWS
    ]
    actual = circuits.check_task(model, paired).frame()["metric_corrupt"]
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("more", [{}, {"corrupt": "Ann and Bob:  Tim to"}, {"@B": "and"}])
def test_donors_change_no_positions_name(model, more):
    task = circuits.make_task(model, [ROWS[0] | more])
    twice = task.with_donor("order").with_donor("IO")
    assert twice.corrupt == task.variables["IO"].donors
    assert token_names(twice, 0) == token_names(task, 0)


def test_a_corrupt_pair_is_the_one_variable_of_a_task_with_no_other(model):
    task = circuits.make_task(model, [{"clean": "a b", "corrupt": "a c"}])
    assert (task.variable_names, task.with_donor("corrupt")) == (("corrupt",), task)
    with pytest.raises(InputError, match="no variable 'place'. Its variables are: order, IO."):
        circuits.make_task(model, ROWS).with_donor("place")
    with pytest.raises(InputError, match="It has none"):
        circuits.make_task(model, ["a b"]).with_donor("corrupt")


def test_a_donor_that_is_missing_equal_or_too_long_is_a_bad_row(model):
    faults = [{}, {"IO": ROWS[0]["clean"] + " "}, {"IO": "a" * CONTEXT}]
    rows = ROWS + [ROWS[0] | {"variables": {"order": "b a"} | fault} for fault in faults]
    with pytest.raises(InputError) as refusal:
        circuits.make_task(model, rows)
    for line in (
        "3 of 6 rows cannot be used",
        "a missing donor, at row 4: the variable IO has no donor",
        "a donor that equals its prompt, at row 5: the donor for IO",
        "too long a donor, at row 6: the donor for IO is 98 tokens long",
    ):
        assert line in str(refusal.value)
    task = circuits.make_task(model, rows, skip_bad_rows=True)
    assert (task.variables, task.skipped_rows) == (circuits.make_task(model, ROWS).variables, 3)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["07", "34", "-2"], (7, 34, -2)),
        (["0.5", "2", "1e2"], (0.5, 2.0, 100.0)),
        (["07", "7", "8"], ("07", "7", "8")),
        (["1", "nan", "2"], ("1", "nan", "2")),
        (["1,5", "2,5", "3"], ("1,5", "2,5", "3")),
        ([True, False, True], ("true", "false", "true")),
    ],
)
def test_a_label_is_all_numbers_or_all_text(model, cells, values):
    task = circuits.make_task(model, {"clean": ["a b", "a c", "a d"], "label:x": cells})
    assert repr(task.labels["x"]) == repr(values)
    assert ("is no plain number" in str(task.notes)) == bool({"nan", "1,5"} & {*cells})


def test_each_slot_is_a_variable_whose_donor_changes_that_slot_alone(model):
    values = {"S": ["Ann", "Bob", "Eve"], "IO": ["Bob", "Kim", "Al"], "at": ["inn", "inn", "sea"]}
    template = "{S} and {IO} at {at}: {S} to"
    for seed in range(5):
        options = {"templates": template, "columns": {"answer": "IO"}, "seed": seed}
        task = circuits.make_task(model, values, **options)
        assert task.variable_names == ("S", "IO", "at")
        assert task.labels == {k: tuple(v) for k, v in values.items()} | {
            "template": (template,) * 3
        }
        for slot in values:
            for row, cells in task.frame().iterrows():
                own = {name: column[row] for name, column in values.items()}
                others = [own | {slot: x} for x in values[slot] if x not in own.values()]
                answers = {template.format(**words) + " ": words["IO"] for words in others}
                assert answers[cells[f"variable:{slot}"]] == cells[f"variable:{slot}:answer"]


def test_a_donors_answer_is_known_only_where_the_table_has_it(model):
    sums = [{"a": a, "b": b, "answer": a + b} for a in (1, 2) for b in (3, 5)]
    frame = circuits.make_task(model, sums, templates="{a}+{b}=").frame()
    assert frame["variable:a"].tolist() == ["2+3=", "2+5=", "1+3=", "1+5="]
    assert frame["variable:b:answer"].tolist() == ["6", "4", "7", "5"]
    assert circuits.make_task(model, sums[::3], templates="{a}+{b}=").donor_answers("a") is None


def test_a_slot_that_cannot_be_a_variable_costs_no_row_and_says_why(model):
    values = {"x": ["a", "b"], "y": ["c", "d"], "z": ["e", "e"], "mean": ["f", "g"]}
    task = circuits.make_task(model, values, templates=["{x} {y} {z} {mean}", "{x} {z} {mean}"])
    assert (len(task), task.variable_names) == (4, ("x",))
    notes = " ".join(task.notes)
    assert "y is not a variable. Of the rows, 2 with no such slot (prompt 1, template 2" in notes
    assert "z is not a variable" in notes and "mean is not a variable" in notes


def test_mibs_counterfactuals_are_variables_with_their_answers(model):
    def asking(io, s, key=0):
        return {"prompt": f"{io}, {s}: {s} to", "choices": [io, s], "answerKey": key}

    rows = [
        asking(io, s)
        | {"template": "{A}, {B}: {B} to", "metadata": {"indirect_object": io, "subject": s}}
        | {"s2_io_flip_counterfactual": asking(s, io), "abc_counterfactual": asking("X", "Y", -1)}
        | {"same_counterfactual": asking(io, s)}
        for io, s in [("Ann", "Bob"), ("Eve", "Kim")]
    ]
    task = circuits.make_task(model, rows)
    assert task.variable_names == ("s2_io_flip", "abc")
    assert (task.donor_answers("s2_io_flip"), task.donor_answers("abc")) == (task.wrong, None)
    assert list(task.labels) == ["template"]
    assert "same is not a variable" in " ".join(task.notes)


def test_the_command_shows_and_saves_them(small_folder, tmp_path, capsys):
    (path := tmp_path / "task.json").write_text(json.dumps(ROWS))
    command, output = ["task", str(small_folder("gpt2")), "--task", str(path)], tmp_path / "out.csv"
    assert main(command) == main([*command, "-o", str(output)]) == 0
    printed = "".join(capsys.readouterr())
    assert "variable   IO: [B] <- [Z]; [b] <- [e]" in printed and "label      age: 7" in printed
    assert [row["label:age"] for row in csv.DictReader(output.read_text().splitlines())] == [
        "7",
        "31",
        "12",
    ]


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "changed", "changes_answer"),
    [
        ("ioi", {"IO": 1, "S": 2, "order": 2, "place": 1}, "IO"),
        ("ioi-abc", {"IO": 1, "S": 2, "order": 2, "place": 1}, "IO"),
        ("greater-than", {"year": 1, "event": 1}, "year"),
        ("agreement", {"number": 1, "noun": 1, "attractor": 1}, "number"),
        ("capitals", {"country": None, "detail": 1}, "country"),
    ],
)
def test_a_built_in_donor_changes_its_own_words_alone(real, name, changed, changes_answer):
    task = circuits.make_task(real("distilgpt2"), name, n_prompts=100)
    assert task.variable_names == tuple(changed)
    for variable, count in changed.items():
        pairs = zip(
            task.frame()["clean"].str.split(), map(str.split, donors(task, variable)), strict=True
        )
        if count:
            assert {sum(a != b for a, b in zip(*pair, strict=True)) for pair in pairs} == {count}
        same = {a == b for a, b in zip(task.answers, task.donor_answers(variable), strict=True)}
        assert same == {variable != changes_answer}
    assert changes_answer in task.labels and "template" in task.labels


def test_inductions_donors_keep_the_repeat(model):
    task = circuits.make_task(model, "induction")
    for row, clean in enumerate(task.clean):
        tokens, order, shift = (each.donors[row] for each in task.variables.values())
        assert tokens[26:] == order[26:] == clean[26:]
        assert order != clean and sorted(order) == sorted(clean)
        assert shift[:1] + shift[2:] == clean and shift[1] not in clean


def test_one_task_can_pair_its_prompts_with_several_variables_donors(small):
    model = small("gpt2")
    plain, mixed = (
        circuits.make_task(model, n_prompts=6, donors=x) for x in ([], ["order", "TOKENS"])
    )
    used = [
        next(name for name, each in plain.variables.items() if each.donors[row] == pair)
        for row, pair in enumerate(mixed.corrupt)
    ]
    assert sorted(used) == ["order"] * 3 + ["tokens"] * 3 and mixed.clean == plain.clean
    assert all(token_names(mixed, row) == token_names(plain, row) for row in range(6))
    assert mixed.name == "induction with donors of order, tokens" and mixed.digest != plain.digest
    with pytest.raises(InputError, match="no variable 'size'"):
        circuits.make_task(model, donors="size")
