import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

import circuits
from circuits import InputError
from circuits.tasks.builtin.prose import calibration_texts, task_texts
from circuits.tasks.make_task import calibration_task, check_task
from circuits.tasks.registry import MAX_GENERATED
from tests.support.small_models import CONTEXT, small_native


def test_the_registry_and_the_file_reader_do_not_import_torch():
    code = (
        "import sys, circuits.cli.task_flags, circuits.tasks.readers.files,"
        "circuits.tasks.readers.templates;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.real
def test_ioi_asks_for_the_name_that_is_not_repeated_and_a_third_name_corrupts_it(gpt2):
    task = circuits.make_task(gpt2, "ioi", n_prompts=400)
    assert len(set(task.clean)) == 400
    for clean, corrupt, (answer,), (wrong,) in zip(
        task.clean, task.corrupt, task.answers, task.wrong, strict=True
    ):
        assert (clean.count(answer), clean.count(wrong)) == (1, 2)
        changed = [(old, new) for old, new in zip(clean, corrupt, strict=True) if old != new]
        assert [old for old, _ in changed] == [wrong]
        assert changed[0][1] not in clean
        assert corrupt.index(wrong) == clean.index(wrong)
    answer_first = [c[2] == a[0] for c, a in zip(task.clean, task.answers, strict=True)]
    assert sum(answer_first[:200]) == sum(answer_first[::2]) == 100


@pytest.mark.real
def test_greater_than_counts_exactly_the_later_years_as_right(gpt2):
    task = circuits.make_task(gpt2, "greater-than", n_prompts=200)
    decode = gpt2.vocabulary.tokenizer.decode
    assert len(set(task.clean)) == 200
    for clean, corrupt, right, wrong in zip(
        task.clean, task.corrupt, task.answers, task.wrong, strict=True
    ):
        century, start = re.search(r" (\d\d)(\d\d) .* \1$", decode(clean)).groups()
        assert decode(corrupt) == decode(clean).replace(century + start, century + "01")
        assert [decode(t) for t in right] == [f"{y:02}" for y in range(int(start) + 1, 100)]
        assert [decode(t) for t in wrong] == [f"{y:02}" for y in range(int(start) + 1)]


@pytest.mark.real
def test_ioi_abc_replaces_all_three_names_and_knows_where_they_stand(gpt2):
    task, first = circuits.make_task(gpt2, "ioi-abc", n_prompts=300), []
    for row, (clean, corrupt) in enumerate(zip(task.clean, task.corrupt, strict=True)):
        (io,), (s1,), (s2,) = (dict(task.positions[row])[name] for name in ("IO", "S1", "S2"))
        assert (clean[io], clean[s1], clean[s2]) == (*task.answers[row], *task.wrong[row] * 2)
        assert {at for at, token in enumerate(corrupt) if token != clean[at]} == {io, s1, s2}
        assert len({clean[io], clean[s1], corrupt[io], corrupt[s1], corrupt[s2]}) == 5
        assert max(io, s1) < s2
        first.append(io < s1)
    assert (sum(first), len(set(task.clean))) == (150, 300)
    assert len({prompt[1:3] for prompt in task.clean if prompt[2] not in prompt[3:]}) >= 10
    assert len(set(map(len, task.clean))) >= 4


@pytest.mark.real
def test_capitals_pairs_each_country_with_its_capital_whatever_their_lengths(gpt2, named):
    task = circuits.make_task(gpt2, "capitals", n_prompts=1000)
    capital = {}
    for row, (clean, corrupt, answer, wrong) in enumerate(task.frame().iloc[:, :4].values):
        country = named(task, row)["country"]
        assert named(task, row)["relation"] == " capital"
        assert capital.setdefault(country, answer) == answer != wrong
        before, after = clean.split(country)
        other = corrupt.removeprefix(before).removesuffix(after)
        assert capital.setdefault(other, wrong) == wrong
    assert (capital[" Kenya"], capital[" the United Kingdom"]) == (" Nairobi", " London")
    assert len(circuits.make_task(gpt2, task, answer="first")) == len(set(task.clean)) == 1000


@pytest.mark.real
def test_agreement_follows_the_subject_and_is_balanced(gpt2, named):
    task, kinds = circuits.make_task(gpt2, "agreement", n_prompts=64), []
    for row, (clean, corrupt, answer, wrong) in enumerate(task.frame().iloc[:, :4].values):
        subject, attractor = (named(task, row)[name] for name in ("subject", "attractor"))
        plural = subject.endswith("s")
        assert corrupt == clean.replace(subject, subject[:-1] if plural else f"{subject}s")
        verbs = (wrong, answer) if plural else (answer, wrong)
        assert verbs in [(" is", " are"), (" was", " were"), (" has", " have")]
        kinds.append((plural, attractor.endswith("s")))
    assert sorted(Counter(kinds).values()) == [16] * 4


@pytest.mark.real
@pytest.mark.parametrize("name", ["ioi", "greater-than", "ioi-abc", "capitals", "agreement"])
def test_a_seed_fixes_the_prompts_and_gpt2_can_do_them(gpt2, name):
    task = circuits.make_task(gpt2, name, seed=3)
    assert len(task) == 32
    assert task == circuits.make_task(gpt2, name, seed=3)
    assert task.clean != circuits.make_task(gpt2, name, seed=4).clean
    check = check_task(gpt2, task.take(range(12)))
    assert check.able
    assert not check.warnings


@pytest.mark.parametrize(
    ("name", "reason"), [("ioi", "one token each"), ("greater-than", "splits years into digits")]
)
def test_a_tokenizer_that_cannot_do_a_task_is_refused_with_the_reason(small, name, reason):
    with pytest.raises(InputError, match=reason):
        circuits.make_task(small("llama"), name)


@pytest.mark.parametrize("name", ["ioi", "greater-than", "ioi-abc", "capitals", "agreement"])
def test_a_model_with_a_language_of_its_own_is_refused_english(small, name):
    with pytest.raises(InputError, match="no English"):
        circuits.make_task(replace(small("gpt2"), own_text=("ab", "cd")), name)


def test_a_model_without_a_tokenizer_is_told_so():
    model = circuits.load(small_native())
    for name in ("ioi", "greater-than", "text"):
        with pytest.raises(InputError, match="no tokenizer"):
            circuits.make_task(model, name)
    with pytest.raises(InputError, match="no tokenizer.*token ids"):
        calibration_task(model)
    assert calibration_task(model, [[1, 2, 3]]).clean == ((1, 2, 3),)


@pytest.mark.parametrize("count", [0, -1, 2.5, MAX_GENERATED + 1])
def test_an_impossible_number_of_prompts_is_refused(small, count):
    with pytest.raises(InputError, match="number of prompts"):
        circuits.make_task(small("gpt2"), "induction", n_prompts=count)


def test_prose_is_cut_to_a_short_context_and_calibration_shares_none_of_it(small):
    model = small("gpt2")
    text, calibration = circuits.make_task(model, "text"), calibration_task(model)
    assert len(text) == 8
    assert all(CONTEXT - 15 < len(p) <= CONTEXT for p in text.clean + calibration.clean)
    assert not set(text.clean) & set(calibration.clean)


def test_a_models_own_text_is_shared_out_in_halves(small):
    model = replace(small("gpt2"), own_text=("a b", "c d", "e f", "g h"))
    assert (task_texts(model), calibration_texts(model)) == (("a b", "c d"), ("e f", "g h"))


@pytest.mark.real
def test_prose_has_the_stated_size_in_gpt2(gpt2):
    assert all(45 <= len(prompt) <= 56 for prompt in circuits.make_task(gpt2, "text").clean)
    assert 1550 < sum(map(len, calibration_task(gpt2).clean)) < 1700


def test_an_unknown_name_lists_the_tasks_and_case_does_not_matter(small):
    model = small("gpt2")
    assert circuits.make_task(model, "Induction") == circuits.make_task(model, "induction")
    with pytest.raises(InputError, match="no such file.*induction, ioi, greater-than, text"):
        circuits.make_task(model, "inductoin")
    with pytest.raises(InputError, match="prompts of your own"):
        circuits.make_task(model, "induction", chat=True)
