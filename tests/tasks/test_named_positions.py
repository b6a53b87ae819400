"""Positions that the user names, and templates that name them."""

import json

import pandas as pd
import pytest

import circuits
from circuits import InputError

IOI = "When Mary and Anna met Ann, Mary gave a key to"
COUNTRIES = [("Peru", "Lima"), ("South Korea", "Seoul"), ("Kenya", "Nairobi"), ("Chad", "Fort")]
VALUES = [{"Country": country, "capital": capital} for country, capital in COUNTRIES]
TEMPLATES = ["The capital of {country} is", "In {country}, fly to"]


@pytest.fixture
def model(small):
    return small("gpt2")


@pytest.mark.real
@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ({"S2": "Mary#2"}, {"S2": (8,)}),
        ({"S": "Mary #1", "IO": "Ann"}, {"S": (2,), "IO": (6,)}),
        ({"a": "ary and An"}, {"a": (2, 3, 4)}),
        ({"a": "a"}, {"a": (10,)}),
        ({"a": " ANNA "}, {"a": (4,)}),
        ({"a": 0, "b": -2}, {"a": (1,), "b": (11,)}),
    ],
)
def test_a_name_covers_every_token_that_overlaps_its_text(gpt2, positions, expected):
    task = circuits.make_task(gpt2, [{"clean": f"  {IOI}", "positions": positions}])
    assert dict(task.positions[0]) == expected


def test_a_column_a_field_and_a_dataframe_name_the_same_positions(model, named, tmp_path):
    rows = [{"clean": "in Perú now", "positions": {"Place": "Perú"}}]
    rows += [{"clean": "to 1732 go", "positions": {"place": "1732"}}]
    (tmp_path / "t.csv").write_text(
        "clean;'@ Place\nin Peru\u0301 now;Perú\nto 1732 go;1732\n", "utf-8"
    )
    frame = pd.DataFrame({"clean": [row["clean"] for row in rows], "@Place": ["Perú", 1732]})
    tasks = [circuits.make_task(model, given) for given in (rows, tmp_path / "t.csv", frame)]
    assert len({task.digest for task in tasks}) == 1
    assert named(tasks[0]) == {"Place": "Perú", "Place+1": " ", "END": "w"}
    assert circuits.make_task(model, rows, columns={"positions": None}).positions is None


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ({"S": "Mary"}, "row 1: .*occurs 2 times.*Mary#1 or Mary#2"),
        ({"S": "Mary#3"}, "mention 3 of 'Mary', and the prompt has 2"),
        ({"S": "Mary#0"}, "mention 0"),
        ({"S": "Zoe"}, "'Zoe', which the prompt lacks"),
        ({"S": 99}, "token 99.*as text"),
        ({"end": "key"}, "'end' is taken"),
        ({"a@b": "key"}, "no @"),
        ({"a": "key", "A": "gave"}, "differ only in case"),
    ],
)
def test_a_position_that_cannot_be_placed_says_why(model, positions, message):
    with pytest.raises(InputError, match=message):
        circuits.make_task(model, [{"clean": IOI, "positions": positions}])


def test_the_check_counts_the_prompts_that_lack_a_position(model):
    rows = [
        {"clean": "ab c", "@x": "ab"},
        {"clean": "ab c", "@x": "c"},
        {"clean": "ab c", "@x": ""},
    ]
    assert "only in a part: x in 1." in str(circuits.check_task(model, rows))


def test_a_field_called_positions_that_names_nothing_is_passed_over_as_before(model):
    rows = [{"clean": "ab", "answer": "c", "positions": other} for other in ([0, 1], {"a": [0]})]
    assert circuits.make_task(model, rows).positions is None


def test_every_row_fills_every_template_and_is_paired_with_another_row(model, named):
    task = circuits.make_task(model, VALUES, templates=TEMPLATES, columns={"answer": "capital"})
    cases = [(template, *row) for row in COUNTRIES for template in TEMPLATES]
    frame = task.frame()
    assert task.metric == "logit-difference"
    assert len(task) == len(cases)
    for row, (template, country, capital) in enumerate(cases):
        clean, corrupt, answer, wrong = frame.iloc[row, :4]
        assert (clean, answer) == (template.format(country=country) + " ", capital)
        others = [(template.format(country=a) + " ", b) for a, b in COUNTRIES if a != country]
        assert (corrupt, wrong) in others
        assert named(task, row)["country"] == country


def test_templates_work_from_python_and_from_files_and_a_seed_fixes_the_pairs(model, tmp_path):
    document = {"templates": TEMPLATES, "values": VALUES, "answer": "{capital}"}
    (tmp_path / "t.json").write_text(json.dumps(document, indent=1))
    (tmp_path / "v.txt").write_text("My values\n" + pd.DataFrame(VALUES).to_csv(sep=";"))
    options = {"templates": TEMPLATES, "columns": {"answer": "capital"}}
    tasks = [
        circuits.make_task(model, document),
        circuits.make_task(model, document | {"values": pd.DataFrame(VALUES).to_dict("list")}),
        circuits.make_task(model, tmp_path / "t.json"),
        circuits.make_task(model, tmp_path / "v.txt", **options),
        circuits.make_task(model, pd.DataFrame(VALUES), **options),
    ]
    assert len({task.digest for task in tasks}) == 1
    reseeded = circuits.make_task(model, document, seed=1)
    assert (reseeded.clean, reseeded.seed) == (tasks[0].clean, 1)
    assert reseeded.corrupt != tasks[0].corrupt


def test_a_repeated_slot_is_numbered_and_a_slot_can_be_the_answer(model):
    values = [{"IO": "Al", "S": "Bo"}, {"IO": "Cy", "S": "Di"}]
    columns = {"answer": "IO", "wrong": "S"}
    task = circuits.make_task(model, values, templates="{IO}, {S}: {S} {{to}}", columns=columns)
    assert task.frame().iloc[0, :4].tolist() == ["Al, Bo: Bo {to} ", "Cy, Di: Di {to} ", "Al", "Bo"]
    assert dict(task.positions[0]) == {"IO": (1, 2), "S1": (5, 6), "S2": (9, 10)}


@pytest.mark.parametrize(("option", "answers"), [("whole", ["x", "y"]), ("first", ["xa", "y"])])
def test_a_pair_is_never_drawn_from_a_row_with_the_same_answer(model, option, answers):
    values = [{"n": n, "answer": answers[0] if n else answers[1]} for n in range(30)]
    values += [{"n": n, "answer": "xb"} for n in range(30, 60) if option == "first"]
    frame = circuits.make_task(model, values, templates="{n} is", answer=option).frame()
    assert set(frame["corrupt"][1:]) == {"0 is "}


def test_a_template_without_an_answer_column_warns_of_the_unused_one(model):
    with pytest.warns(UserWarning, match="not used: capital"):
        assert circuits.make_task(model, VALUES, templates=TEMPLATES).metric == "next-token"


def test_a_bad_row_of_values_is_skipped_and_pairs_with_nothing(model):
    values = [{"x": "a", "answer": "b"}, {"x": "c", "answer": ""}, {"x": "e", "answer": "f"}]
    task = circuits.make_task(model, values, templates="{x} (", skip_bad_rows=True)
    assert (task.frame()["corrupt"].tolist(), task.skipped_rows) == (["e (", "a ("], 1)


@pytest.mark.parametrize(
    ("templates", "values", "message"),
    [
        ("The capital is", VALUES, "has no slot"),
        ("Of {land}", VALUES, "no column for the slot {land}; it has: country, capital"),
        ("Of {country", VALUES, "braces that are not a slot"),
        ("Of {}", VALUES, "braces that are not a slot"),
        ("Of {country!r}", VALUES, "braces that are not a slot"),
        ([], VALUES, "no template"),
        ([5], VALUES, "must be text"),
        ("Of {country}", VALUES[:1], "needs another row"),
        ("Of {other}", [{"other": "a"}, {"other": "b"}], "'other' is taken"),
        ([f"{n} {{country}}" for n in range(101)], VALUES * 250, "over 100,000 prompts"),
    ],
)
def test_a_template_that_cannot_be_filled_says_why(model, templates, values, message):
    with pytest.raises(InputError, match=message):
        circuits.make_task(model, values, templates=templates)
