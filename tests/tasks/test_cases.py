"""Files as researchers brought them, on distilgpt2. The values are from plain transformers."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import transformers as tf

import circuits
from circuits.cli import main
from tests.support.plain_answers import log_probability
from tests.support.small_models import small_model

pytestmark = pytest.mark.real
CASES = Path(__file__).parents[1] / "fixtures" / "tasks"


@pytest.fixture(scope="module")
def model(real):
    return real("distilgpt2")


@pytest.fixture(scope="module")
def difference(model):
    twin = tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    encode = model.vocabulary.tokenizer.encode

    def of(prompt, right, wrong, tokens=None):
        ids = [50256, *encode(prompt)]
        a, b = (
            log_probability(twin, ids, encode(f" {x.strip()}")[:tokens]) for x in (right, wrong)
        )
        return a - b

    return of


def checked(model, name, **options):
    task = circuits.make_task(model, CASES / name, **options)
    return task, circuits.check_task(model, task)


@pytest.mark.parametrize(
    ("name", "options", "metric", "value"),
    [
        ("end_token.jsonl", {}, "log-probability", -1.8464),
        ("facts.json", {}, "logit-difference", 4.0236),
        ("facts_token_columns.csv", {}, "logit-difference", 4.0236),
        ("wrapped_positions.json", {}, "logit-difference", 1.3155),
        ("single_lists.jsonl", {"metric": "logit-difference"}, "logit-difference", 1.3155),
    ],
)
def test_a_case_gives_its_value(model, name, options, metric, value):
    task, check = checked(model, name, **options)
    assert task.metric == metric
    assert check.frame()["metric"].mean() == pytest.approx(value, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "options", "values"),
    [
        ("closing_quote.jsonl", {}, [3.5713, 3.3429]),
        (
            "rows_under_samples.json",
            {
                "templates": "The capital of {subject} is",
                "columns": {"answer": "object"},
                "metric": "log-probability",
            },
            [-9.2624, -6.5017],
        ),
        ("array_of_pairs.json", {"columns": {"clean": 1, "answer": 2}}, [-2.2245, -0.7095]),
        ("whole_sentences.jsonl", {}, [3.5024, 5.9171]),
        ("multiple_choice.jsonl", {}, [2.4337, 1.6184]),
    ],
)
def test_a_case_gives_each_rows_value(model, name, options, values):
    check = checked(model, name, **options)[1]
    assert check.frame()["metric"].tolist() == pytest.approx(values, abs=2e-4)
    assert "far likelier" not in str(check)


def test_advice_on_columns_names_the_likely_one_or_their_numbers(model):
    with pytest.warns(UserWarning, match="If goal holds them"):
        circuits.make_task(model, CASES / "id_column.csv")
    with pytest.raises(circuits.InputError, match="by their numbers, from 1.*'clean': '1'"):
        circuits.make_task(model, CASES / "array_of_pairs.json")


def test_the_model_judges_the_space_that_was_guessed_before_an_answer(model):
    rows = [{"clean": "Every day we go out for a walk, and today we are walk", "answer": "ing"}]
    check = circuits.check_task(model, rows)
    assert (
        "it is read as [·walk][·ing]" in check.warnings[-1]
        and "[·walk][ing] has" in check.warnings[-1]
    )
    assert "model says [" in str(check)
    assert "far likelier" not in str(
        circuits.check_task(model, circuits.make_task(model, rows, verbatim=True))
    )
    check = circuits.check_task(model, [{"clean": "The number after 7", "answer": "8"}])
    assert "continues a number, as in [·7][8]" in str(check)


def test_an_unlikely_answer_gets_a_warning_although_it_beats_the_wrong_one(model):
    rows = [{"clean": "The capital of Egypt is", "answer": "Cairo", "wrong": "Oslo"}]
    check = circuits.check_task(model, rows)
    assert check.able and "only 0.0015: the model would rather say" in check.warnings[0]


def test_whole_sentences_can_be_ablated_though_they_share_one_token(model):
    task = circuits.make_task(model, CASES / "whole_sentences.jsonl")
    assert [len(prompt) for prompt in task.clean] == [7, 1]
    assert circuits.ablate(model, ["MLP0"], task, ablation="zero").effect < -1


def test_auto_circuits_layout_keeps_its_positions_apart(model, named):
    task, check = checked(model, "wrapped_positions.json")
    assert check.frame()["metric_corrupt"].mean() == pytest.approx(-3.6255, abs=2e-4)
    assert named(task) == {"X-1": " of", "X": " hot", "END": " is"}
    assert dict(task.positions[0]) == {"X": (4,), "X-1": (3,), "X+1": (5,)}
    bare = circuits.make_task(model, CASES / "wrapped_positions.json", bos=False)
    assert named(bare) == named(task)


def test_lists_of_one_answer_keep_their_released_metric_and_say_so(model):
    task, check = checked(model, "single_lists.jsonl")
    assert task.metric == "probability-difference"
    assert "choose the metric logit-difference" in check.description
    assert "0.000 " not in str(check)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("capitals.csv", "clean corrupt answer wrong"),
        ("one_long_answer.jsonl", "clean - answer wrong"),
        ("one_uneven_pair.jsonl", "clean_prefix patch_prefix clean_answer patch_answer"),
    ],
)
def test_every_row_runs_and_scores_as_in_transformers(model, difference, name, columns):
    lines = (CASES / name).read_text().splitlines()
    rows = list(csv.DictReader(lines) if name.endswith("csv") else map(json.loads, lines))
    clean, corrupt, right, wrong = columns.split()

    frame = checked(model, name)[1].frame()

    for column, prompt in (("metric", clean), ("metric_corrupt", corrupt))[: 1 + (corrupt != "-")]:
        expected = [difference(row[prompt], row[right], row[wrong]) for row in rows]
        assert frame[column].tolist() == pytest.approx(expected, abs=1e-3)


def test_first_tokens_alone_are_scored_on_request(model, difference):
    task, check = checked(model, "capitals.csv", answer="first")
    kenya = task.frame().iloc[9]
    assert (kenya["answer"], kenya["origin"]) == (" N", "line 11")
    expected = difference(kenya["clean"], "Nairobi", "Lima", tokens=1)
    assert check.frame()["metric"][9] == pytest.approx(expected, abs=1e-3)
    whole = circuits.make_task(model, CASES / "capitals.csv")
    assert circuits.make_task(model, whole, answer="first").digest == task.digest != whole.digest


def test_the_check_shows_how_uneven_pairs_line_up(model):
    text = str(checked(model, "capitals.csv")[1])
    assert "In 2 of 16 pairs the lengths differ" in text
    assert "line 5: [·the][·United][·Kingdom] <- [·Egypt][·Egypt][·Egypt]" in text
    assert "line 7: [·South][·Korea] <- [·China][·China]" in text


def test_unread_answers_get_a_warning_and_the_mapping_and_never_a_pass(model, tmp_path, capsys):
    path = tmp_path / "facts.csv"
    path.write_text("Prompt,Expected\nThe Louvre is a museum in,Paris\n")
    with pytest.warns(UserWarning, match="not used: expected.*columns=\\{'answer': 'expected'\\}"):
        check = circuits.check_task(model, path)
    assert not check.able
    assert "expected" in check.warnings[0]
    assert main(["task", "distilgpt2", "--task", str(path)]) == 0
    printed = "".join(capsys.readouterr())
    assert printed.count("--column answer=expected") == 1 and "columns={" not in printed
    mapped = circuits.make_task(model, path, columns={"answer": "expected"})
    assert circuits.check_task(model, mapped).warnings == ()


@pytest.mark.parametrize("chat", [False, True])
def test_every_row_of_capitals_goes_through_discovery(smol, chat):
    """On random weights, behind SmolLM2's tokenizer and chat template."""
    weights = small_model("llama", vocab_size=smol.vocabulary.size)
    model = replace(circuits.load(weights), vocabulary=smol.vocabulary)
    task = circuits.make_task(model, CASES / "capitals.csv", chat=chat)
    found = circuits.discover(model, task, edges=30, steps=1, baselines=False)
    assert (len(task), len(found.judged_on), found.graph.graph["n_prompts"]) == (16, 8, 16)
    assert math.isfinite(found.kl_recovered) and found.graph.number_of_edges() > 0
