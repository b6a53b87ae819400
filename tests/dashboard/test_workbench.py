"""Working in a report's figure, and changing parts there and on the Ablate page."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import circuits
from circuits.ablation.edits import read_vectors
from circuits.reporting.sentences import number
from circuits.study import catalogue, contents, reports
from circuits.study.task_source import TaskSource
from tests.support.dashboard import Page

PETS = {
    "templates": [f"{word} {{pet}} is a" for word in ("my", "a", "the", "one")],
    "values": [{"pet": pet, "answer": pet[-1]} for pet in ("cat", "dog", "hen")],
}


@pytest.fixture(scope="module")
def made(small_folder):
    """The choices that lead to a report, which tests copy before they change it."""
    study = catalogue.create("test")
    choices = TaskSource("template", json.dumps(PETS).encode()).choices(study)
    choices |= {"model": small_folder("gpt2"), "report_steps": 2, "boxes": 5, "study": study.id}
    Page("report", **choices).press("Make the report")
    return study, choices


@pytest.fixture
def bench(made, request):
    """`bench(group="G1")` opens this test's own copy of the report. It returns the page."""
    study, choices = made
    first, key = contents.listed(study, "report")[0], reports.graph_id(request.node.name)
    reports.keep(study, key, reports.read(study, first.key), "copy", first.choices)
    return lambda name="report", **more: Page(name, **choices, report=key, **more)


def saved(page):
    return json.loads(page.download("report.json"))["graph"]


def largest(page):
    return max(saved(page)["groups"], key=lambda group: len(group["members"]))


def test_a_box_is_changed_on_the_test_prompts_and_a_pinned_result_runs_again(bench, small):
    box = largest(bench())
    page, model = bench(group=box["id"]), small("gpt2")
    found, task = reports.read(page.study, page.choices["report"]), circuits.make_task(model, PETS)
    parts, held_out = found.parts(box["id"]), found.held_out(task)
    expected = {
        "remove": circuits.ablate(model, parts, held_out),
        "swap": circuits.intervene(model, [circuits.Edit(x, to="pet") for x in parts], held_out),
        "scale": circuits.intervene(
            model, [circuits.Edit(x, to="zero", scale=-1) for x in parts], held_out
        ),
    }
    for how, result in expected.items():
        assert f"to {number(result.metric_ablated)}:" in page.set("choice_test", how).said("text")
        assert "\nnow: " in page.said("text")
        claim = saved(page.press("Pin to the report"))["own_claims"][-1]
        names = {"circuits": circuits, "model": model, "task": task, "found": found}
        assert eval(claim["python"], names).effect == pytest.approx(result.effect, abs=1e-6)
        assert claim["text"][:80].encode() in page.download("report.html")
    assert len(saved(page.press("Unpin"))["own_claims"]) == 2

    page.set("choice_test", "steer").press("Keep the vector")
    assert contents.listed(page.study, "vector")[-1].name.startswith("pet from")
    assert page.press("More options").app.text_input("choice_parts").value == " ".join(parts)
    page = bench("ablate", parts="embed@pet", change="swap").press("Run").press("Find its")
    assert read_vectors("d.safetensors", page.download("directions.safetensors")).shape[1] == 32


def test_every_mark_offers_its_closer_looks(bench):
    about = saved(bench())
    boxes = [box for box in about["groups"] if any("H" in name for name in box["members"])]
    arrow = max(about["arrows"], key=lambda arrow: len(arrow["kinds"]))
    marks = boxes[0]["id"], "{}@{}".format(boxes[0]["members"][0], boxes[0]["at"])
    for mark in (*marks, "{source}:{target}".format(**arrow)):
        page = bench(group=mark)
        for view in page.app.get_by_key("choice_look").options:
            look = page.set("choice_look", view).app.get_by_key("closer_look")
            assert page.said("error") == "" and (look.get("vega_lite_chart") or look.dataframe)


def test_edits_move_the_figures_numbers_keep_other_tabs_names_and_are_undone(bench, small):
    before = saved(bench())
    box = largest(bench())
    other = next(group["id"] for group in before["groups"] if group != box)
    page, second = bench(group=f"{box['members'][0]}@{box['at']}"), bench(group=other)
    second.set(f"name_{page.choices['report']}_{other}", "from another tab")

    split = saved(page.press("Give it a box of its own"))
    assert len(split["groups"]) == len(before["groups"]) + 1
    assert split["kl_recovered"] == pytest.approx(before["kl_recovered"], abs=1e-4)
    dropped = saved(page.press("Drop it"))
    model, graph = small("gpt2"), reports.read(page.study, page.choices["report"])
    again = circuits.evaluate_circuit(model, graph, graph.held_out(circuits.make_task(model, PETS)))
    assert dropped["kl_recovered"] == pytest.approx(again.kl_recovered, abs=1e-5)
    assert "from another tab" in [group["name"] for group in dropped["groups"]]

    also = saved(page.set("also", "own templates 1"))["also"]
    assert [row["n"] for row in also if not row["template"]] == [dropped["n_held_out"], 12]
    assert saved(page.press("Undo the run").press("Undo drop")) == split
    assert saved(page.press("Undo split").press("Undo the name")) == before


def test_a_box_is_a_part_by_name_and_the_head_graph_leads_back_to_it(bench):
    box = next(x for x in saved(bench())["groups"] if any("H" in name for name in x["members"]))
    page = bench(group=box["id"])
    page.set(f"name_{page.choices['report']}_{box['id']}", "Pet movers")
    head = next(name for name in box["members"] if "H" in name)

    said = bench("ablate", parts="Pet movers, MLP2").press("Ablate").said("text")
    assert f"With {box['members'][0]}@{box['at']}, " in said and "MLP2 removed" in said
    page = bench("graph", head=head).set("choice_test", "remove")
    assert f"With {head} removed by resample" in page.said("text")
    assert any(label.startswith("In the box") for label in page.buttons())
    assert page.press("In the box").app.title[0].value == "Report"


def test_a_vector_is_added_and_a_position_that_few_rows_have_is_continued(small_folder, small):
    rows = [{"clean": f"row {n} is", "@cue": "is" * (n == 17) and "row"} for n in range(40)]
    study, file = catalogue.create("test"), io.BytesIO()
    np.save(file, vector := np.linspace(-1, 1, 32, dtype="float32"))
    contents.keep_vector(study, "up.npy", file.getvalue())
    choices = TaskSource("table", json.dumps(rows).encode()).choices(study)
    choices |= {"model": small_folder("gpt2"), "study": study.id, "change": "add", "strength": 3}

    page = Page("ablate", **choices, parts="resid1@cue").press("Run").press("Continue")

    edit = circuits.Edit("resid1@cue", add=vector, scale=3)
    expected = circuits.intervene(small("gpt2"), edit, rows)
    assert f"a change of {number(expected.effect, signed=True)}" in page.said("text")
    assert list(page.app.dataframe[-1].value["prompt"]) == ["row 17 is"]
    assert page.said("error") == ""


def test_a_neurons_card_gives_its_activation_by_a_label(bench, small):
    box = next(group for group in saved(bench())["groups"] if "neurons" in group)
    page, model = bench(group=box["id"], look="Neurons", neuron_label="pet"), small("gpt2")
    found = reports.read(page.study, page.choices["report"])
    part = f"{box['neurons']['leading'][0]['name']}@{box['at']}"
    card = circuits.lens(model, part, found.held_out(circuits.make_task(model, PETS))).card()

    table = pd.read_csv(io.BytesIO(page.download("neuron.csv")))
    assert list(table["value"]) == list(card.by_label("pet")["value"])
    np.testing.assert_allclose(table["activation"], card.by_label("pet")["activation"], atol=1e-5)


def test_a_part_is_swapped_only_along_its_directions(small_folder, small):
    page = Page(
        "ablate", model=small_folder("gpt2"), change="swap", variable="tokens", parts="L1H0"
    )
    page.press("Run").press("Find its directions").press("Swap only along them").press("Run")

    along = circuits.interchange(small("gpt2"), "L1H0", "induction").directions("tokens")
    expected = circuits.intervene(small("gpt2"), circuits.Edit("L1H0", to="tokens", along=along))
    assert "only along tokens directions at L1H0" in page.said("text")
    assert f"a change of {number(expected.effect, signed=True)}" in page.said("text")
    assert "along='./tokens" in page.said("code") and page.said("error") == ""


def test_the_saved_example_opens_with_no_model_and_says_that_it_is_saved(monkeypatch):
    monkeypatch.setattr("circuits.dashboard.models.load", None)
    page = Page("app.py").press("See a finished example")
    assert "Saved example" in page.app.selectbox("earlier_report").options[0]
    box = next(x for x in saved(page)["groups"] if "L9H9" in x["members"] and x["at"] == "END")

    page = Page("report", study=page.study.id, **page.study.index["choices"] | {"group": box["id"]})

    assert number(box["removed"]["metric"]["mean"], signed=True) in page.said("text")
    about = saved(page)
    source = TaskSource.of(page.study, reports.origin(page.study, page.choices["report"]))
    assert (source.kind, source.options["n_prompts"]) == (about["task"], about["n_prompts"])
