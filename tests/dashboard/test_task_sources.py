"""The Task page's options, and the tasks that a study keeps."""

import io
import json
import threading

import pandas as pd
import pytest

import circuits
from circuits.dashboard import jobs, task_editor
from circuits.study import catalogue, task_source
from circuits.study.task_source import TaskSource
from tests.support.dashboard import Page
from tests.support.small_models import byte_tokenizer, save_small_model

pytestmark = pytest.mark.filterwarnings("ignore:No answers were read")


def opened(model, source, name="task"):
    study = catalogue.create("test")
    study.remember({"ablation": "automatic"})
    return Page(name, model=model, study=study.id, **source.choices(study))


def prompts(page):
    return page.app.get_by_key("task_prompts").dataframe[0].value


def test_unread_answers_get_no_green_check_and_any_page_offers_the_mapping(
    small_folder, monkeypatch
):
    monkeypatch.setattr("circuits.tasks.check._judge", lambda *_: (True, "It does well."))
    model, source = small_folder("gpt2"), TaskSource("file", b"a.csv\0Prompt,Expected\nUnread (,b")
    page = opened(model, source)
    assert "not used: expected" in page.said("warning") and not page.app.success
    page.set("unread_answers", "(none)")
    assert "The model can do this task" in page.said("success") and not page.app.warning
    page = opened(model, source, "patching")
    assert "judged by log-probability" in page.set("unread_answers", "expected").said("caption")


def test_a_workbook_of_values_fills_templates_and_its_answers_can_be_cut(small_folder):
    values = pd.DataFrame({"Land": ["Peru", "Mali"], "answer": ["Lima", "Bamako"]})
    values.to_excel(saved := io.BytesIO(), index=False)
    page = opened(small_folder("gpt2"), TaskSource("file", b"v.xlsx\0" + saved.getvalue()))
    assert "no column named clean" in page.said("error")
    frame = prompts(page.set("template_file_0", "In {land}:"))
    assert frame.iloc[0, :4].tolist() == ["In Peru: ", "In Mali: ", "Lima", "Bamako"]
    assert prompts(page.set("option_answer", "first"))["answer"].tolist() == ["L", "B"]
    assert len(prompts(page.set("option_n_prompts", 1))) == 1


def test_a_table_names_positions_and_shows_how_an_uneven_pair_lines_up(small_folder):
    rows = [{"clean": "to ab (", "corrupt": "to c (", "@place": "ab"}]
    page = opened(small_folder("gpt2"), TaskSource("table", json.dumps(rows).encode()))
    assert "row 1: [a][b] <- [c][c]" in page.said("code")
    assert prompts(page)["named_tokens"][0].startswith("place [a][b]")
    assert prompts(page.set("task_positions", []))["named_tokens"][0].startswith("X1 [a][b]")


def test_chat_options_reach_the_prompts(tmp_path):
    save_small_model(tmp_path, "llama")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    page = opened(tmp_path, TaskSource("typed", b"Hi")).set("option_chat", True)
    page.set("option_system", "Be brief").set("option_reply", "Well")
    assert prompts(page)["clean"][0] == "<system>Be brief<user>Hi<assistant>Well"


@pytest.mark.parametrize(
    "source",
    [
        TaskSource("capitals", None, {"n_prompts": 8, "only_correct": True, "answer": "first"}),
        TaskSource("template", None, {"seed": 3}),
    ],
    ids=lambda source: source.kind,
)
def test_a_verdicts_task_can_be_made_again_from_the_study_a_graph_or_the_code(small, source):
    model, study = small("gpt2"), catalogue.create("test")
    source = source.or_example(model)
    task = source.make(model)
    task_source.register(study, source, task.digest)
    names = {"circuits": circuits, "model": model}
    exec(source.code(model), names)
    again = [
        TaskSource.of(study, task_source.choices_behind(study, task.record())).make(model),
        TaskSource.from_record(json.loads(json.dumps(source.record()))).make(model),
        names["task"],
    ]
    assert [each.digest for each in again] == [task.digest] * 3


def test_the_example_templates_are_in_the_toys_own_words(toy):
    page = opened("toy", TaskSource("template"))
    assert (len(prompts(page)), page.said("error")) == (6, "")


def test_a_template_stays_in_view_while_its_file_is_read_again(small_folder, monkeypatch):
    source = TaskSource("file", b"slow.csv\0city,answer\nRome,I\nOslo,N\n")
    page, read = opened(small_folder("gpt2"), source), threading.Event()
    page.set("template_file_0", "{city} is in").set("template_file_0", "")
    (expander,) = (each for each in page.app.expander if "templates" in each.label)
    assert expander.proto.expanded

    monkeypatch.setitem(jobs._PATIENCE, False, 0)
    monkeypatch.setattr(task_editor, "_columns", lambda _: read.wait(60) and ())
    page.app.get_by_key("template_file_0").set_value("So {city}").run()
    waiting, typed = page.app.main.get("progress"), [box.value for box in page.app.text_input]
    read.set()

    assert waiting and "So {city}" in typed
    assert "2 prompts" in page.run().said("caption")


def test_a_task_that_is_put_aside_comes_back_whole_and_is_listed(small_folder):
    options = {"templates": ["{ort} in"], "encoding": "cp1252", "columns": {"answer": "land"}}
    source = TaskSource("file", "a.csv\0Ort,Land\nKöln,D\nOslo,N".encode("cp1252"), options)
    page = opened(small_folder("gpt2"), source)
    before = prompts(page)

    page.set("task_in_page", "template").set("values_answer", "")
    page.set("values_city", "Bern\tC\nRiga\tL")
    assert set(prompts(page)["answer"]) == {"C", "L"}
    page.set("task_in_page", "induction").set("task_in_sidebar", "file")

    assert prompts(page).equals(before) and "read as cp1252" in page.app.sidebar.text[1].value
    assert (
        "Bern"
        in prompts(page.set("earlier_task", page.app.selectbox("earlier_task").options[1]))[
            "clean"
        ][0]
    )


def test_pairs_come_from_chosen_variables_and_one_that_is_gone_has_a_way_on(small_folder):
    values = [{"a": a, "b": b, "answer": a} for a, b in ("xp", "yq", "zr")]
    document = json.dumps({"templates": ["{a} and {b} is"], "values": values}).encode()
    page = opened(small_folder("gpt2"), TaskSource("template", document)).set(
        "option_donors", ["b"]
    )
    assert [text[0] for text in prompts(page)["corrupt"]] == ["x", "y", "z"]

    assert "no variable" in page.set("template_own_0", "{a} is").said("error")
    assert page.press("Use the task's own pairs").said("error") == ""
