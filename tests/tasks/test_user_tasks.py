"""Users' own prompts, as token ids and as numbers, against Hugging Face."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.make_task import check_task
from tests.support.plain_answers import log_probability
from tests.support.small_models import VOCAB, byte_tokenizer, small_model, small_native

IOI = "When Mary and John went to the store, {} gave a drink to"
IOI_ROW = f'"{IOI.format("John")}","{IOI.format("Tom")}"'


def with_tokenizer(model, tokenizer, rows=VOCAB):
    return replace(model, vocabulary=Vocabulary(tokenizer, rows))


def saved(tmp_path, text, name="task.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def test_a_file_a_list_and_a_dataframe_give_one_task(small, tmp_path):
    model = small("gpt2")
    rows = [{"clean": "ab (", "corrupt": "ac (", "answer": "x", "wrong": "y"}] * 2
    path = saved(tmp_path, pd.DataFrame(rows).to_csv())
    tasks = [circuits.make_task(model, t) for t in (rows, pd.DataFrame(rows), path, str(path))]
    assert len({task.digest for task in tasks}) == 1
    ids = byte_tokenizer().encode
    assert tasks[0].clean[0] == (256, *ids("ab ("))
    assert (tasks[0].answers[0], tasks[0].wrong[0]) == (tuple(ids("x")), tuple(ids("y")))


@pytest.mark.parametrize(
    ("extra", "metric", "oracle"),
    [
        ({}, None, lambda p, ids, x, y, z: p[:-1].gather(1, ids[1:, None]).mean()),
        ({"answer": "x"}, None, lambda p, ids, x, y, z: p[-1, x]),
        ({"answer": "x", "wrong": "y"}, None, lambda p, ids, x, y, z: p[-1, x] - p[-1, y]),
        ({"answer": "x", "wrong": "y"}, "log-probability", lambda p, ids, x, y, z: p[-1, x]),
        (
            {"answer": ["x", "z", "x"], "wrong": ["y"]},
            None,
            lambda p, ids, x, y, z: p[-1, x].exp() + p[-1, z].exp() - p[-1, y].exp(),
        ),
    ],
)
def test_prompts_of_any_length_score_in_one_batch_as_alone(small, extra, metric, oracle):
    prompts = ["a (", "a much longer <|endoftext|> prompt (", "the third ("]
    task = circuits.make_task(
        small("llama"), [{"clean": p} | extra for p in prompts], metric=metric
    )
    tokenizer, twin, expected = byte_tokenizer(), small_model("llama"), []
    for prompt in prompts:
        ids = torch.tensor([256, *tokenizer.encode(prompt)])
        log_probabilities = twin(ids[None]).logits[0].detach().log_softmax(-1)
        expected.append(float(oracle(log_probabilities, ids, *tokenizer.encode("xyz"))))

    actual = check_task(small("llama"), task).frame()["metric"]

    assert actual.tolist() == pytest.approx(expected, abs=1e-5)


def test_token_ids_are_used_exactly_as_given(small):
    task = circuits.make_task(small("gpt2"), [{"clean": [70, 71], "answer": "x", "wrong": 9}])
    assert (task.clean, task.start_token) == (((70, 71),), False)
    assert (task.answers, task.wrong) == ((tuple(byte_tokenizer().encode("x")),), ((9,),))
    bare = circuits.make_task(circuits.load(small_native()), torch.tensor([[1, 2], [3, 4]]))
    assert bare.clean == ((1, 2), (3, 4))


def test_the_toy_reads_its_own_words_and_is_refused_english(toy):
    *words, last = toy.own_text[0].split()[:6]
    task = circuits.make_task(toy, [{"clean": " ".join(words), "answer": last}])
    assert [*task.clean[0], *task.answers[0]] == toy.vocabulary.encode(" ".join([*words, last]))
    assert len(circuits.make_task(toy, "text")) == 8
    for english in ("ioi", "greater-than", ["The sky is"]):
        with pytest.raises(InputError, match="vocabulary"):
            circuits.make_task(toy, english)


def test_the_start_token_comes_once_or_not_at_all(small):
    model = small("gpt2")
    typed, plain = circuits.make_task(model, ["<|endoftext|>ab", "ab"]).clean
    assert typed == plain == (256, *circuits.make_task(model, ["ab"], bos=False).clean[0])


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "answer", "token"),
    [
        ("The capital of France is", "Paris", "ĠParis"),
        ("The capital of France is ", "Paris", "ĠParis"),
        (" The capital of France is ", " Paris", "ĠParis"),
        ("The war lasted from 1706 to 17", "07", "07"),
        ("The war lasted from 1706 to 17", "7", "07"),  # as a spreadsheet saves it
        ("The war lasted from 1699 to 17", "00", "00"),  # " 1700" is one token
        ("A missing value in R is", "NA", "ĠNA"),
        ("A missing value in Python is", "None", "ĠNone"),
    ],
)
def test_an_answer_is_the_token_that_the_user_meant(gpt2, tmp_path, prompt, answer, token):
    task = circuits.make_task(gpt2, saved(tmp_path, f"clean,answer\n{prompt},{answer}\n"))
    tokenizer = gpt2.vocabulary.tokenizer
    assert task.clean == ((50256, *tokenizer.encode(prompt.strip())),)
    assert task.answers == ((tokenizer.convert_tokens_to_ids(token),),)


@pytest.mark.real
def test_verbatim_keeps_every_space_as_typed(gpt2):
    rows = [{"clean": " They were walk", "answer": "ing"}, {"clean": "Say ", "answer": "hi"}]
    task = circuits.make_task(gpt2, rows, verbatim=True)
    texts = [
        gpt2.vocabulary.decode([*c[1:], *a]) for c, a in zip(task.clean, task.answers, strict=True)
    ]
    assert texts == [" They were walking", "Say hi"]


@pytest.mark.parametrize("answer", [" Paris", "Paris"])
def test_a_tokenizer_that_marks_the_start_of_text_gives_the_token_after_the_prompt(small, answer):
    pieces = ["<s>", "▁", *"Parisn", "▁P", "ar", "is", "▁Par", "▁Paris", "▁i", "▁in"]
    merges = [("▁", "P"), ("a", "r"), ("i", "s"), ("▁P", "ar"), ("▁Par", "is"), ("▁", "i")]
    core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [*merges, ("▁i", "n")]))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Metaspace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert tokenizer.tokenize(" Paris", add_special_tokens=True) == ["<s>", "▁", "▁Paris"]

    model = with_tokenizer(small("llama"), tokenizer)
    task = circuits.make_task(model, [{"clean": "in in", "answer": answer}])

    assert task.clean == ((0, pieces.index("▁in"), pieces.index("▁in")),)
    assert task.answers == ((pieces.index("▁Paris"),),)


@pytest.mark.real
def test_a_space_that_is_a_token_of_its_own_goes_at_the_end_of_both_prompts(smol):
    row = {"clean": "2 + 2 =", "corrupt": "2 + 3 = ", "answer": "4", "wrong": " 5"}
    task, encode = circuits.make_task(smol, [row], bos=False), smol.vocabulary.tokenizer.encode
    assert [*task.clean[0], *task.answers[0]] == encode("2 + 2 = 4")
    assert [*task.corrupt[0], *task.wrong[0]] == encode("2 + 3 = 5")
    mixed = circuits.make_task(smol, [row | {"answer": "42", "wrong": "five"}], bos=False)
    assert [*mixed.clean[0], *mixed.answers[0][0]] == encode("2 + 2 = 42")
    assert [*mixed.clean[0], *mixed.wrong[0]] == encode("2 + 2 = five")


@pytest.mark.parametrize(
    ("answer", "text"), [("<yes>", "Is it<yes>"), (" <yes>", "Is it <yes>"), ("yes", "Is it yes")]
)
def test_an_added_token_takes_no_space_unless_it_is_a_word_or_one_was_typed(small, answer, text):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<yes>", "yes"])
    model = with_tokenizer(small("gpt2"), tokenizer)
    task = circuits.make_task(model, [{"clean": "Is it", "answer": answer}], bos=False)
    assert [*task.clean[0], *task.answers[0]] == tokenizer.encode(text)


def test_long_answers_and_uneven_pairs_score_as_in_transformers(small):
    rows = [
        {"clean": "ab (", "corrupt": "a longer one (", "answer": ["yes", "yep", "y", "no"]},
        {"clean": "a much longer one (", "corrupt": "c (", "answer": ["x"]},
    ]
    rows = [row | {"wrong": ["maybe"]} for row in rows]
    twin, encode = small_model("llama"), byte_tokenizer().encode

    def expected(prompt, answers):
        right = [log_probability(twin, [256, *encode(prompt)], encode(a)) for a in answers]
        wrong = log_probability(twin, [256, *encode(prompt)], encode("maybe"))
        return float(torch.tensor(right).logsumexp(0)) - wrong

    task = circuits.make_task(small("llama"), rows, metric="logit-difference")
    frame = check_task(small("llama"), task).frame()

    for column, prompt in (("metric", "clean"), ("metric_corrupt", "corrupt")):
        values = [expected(rows[0][prompt], ["y", "no"]), expected(rows[1][prompt], ["x"])]
        assert frame[column].tolist() == pytest.approx(values, abs=1e-4)


def test_the_check_warns_where_one_answer_is_the_start_of_the_other(small):
    check = check_task(small("gpt2"), [{"clean": "a (", "answer": "sink", "wrong": "sinks"}])
    assert "first at row 1, one answer is the start of the other" in str(check)


@pytest.mark.parametrize("metric", ["kl", lambda logits, batch: logits[:, -1, 0]])
@pytest.mark.parametrize("answers", [{}, {"answer": "xy", "wrong": "z"}])
def test_whether_the_model_can_do_a_task_does_not_depend_on_the_metric(small, metric, answers):
    model, rows = small("gpt2"), [{"clean": "abc ("} | answers]
    check = check_task(model, circuits.make_task(model, rows, metric=metric))
    assert (check.able, check.findings) == (False, check_task(model, rows).findings)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"corrupt": "(" * 96}, {}, "row 2: the corrupt prompt is 97 tokens"),
        ({"answer": "y" * 96}, {}, "row 2: the prompt is 3 tokens long, its answer adds 95"),
        ({"answer": "do"}, {"answer": "first"}, r"row 2: .* both begin with \[d\]"),
        ({"answer": "y", "wrong": "y "}, {}, "row 2: 'y' is both a right and a wrong"),
        ({"clean": "(" * 96}, {}, "row 2: the prompt is 97 tokens"),
        ({"clean": [5], "corrupt": [6]}, {}, "row 2: the prompt has under two tokens"),
        ({"clean": [5, 260]}, {}, "row 2: .* no token 260"),
        ({"clean": [5, -1]}, {}, "row 2: .* no token -1"),
        ({}, {"chat": True}, "no chat template"),
        ({}, {"metric": "accuracy"}, "Unknown metric"),
        ({}, {"columns": {"prompt": "clean"}}, "Unknown column role"),
        ({}, {"columns": {"wrong": None}, "metric": "logit-difference"}, "a right and a wrong"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_with_the_remedy(small, row, options, message):
    good = {"clean": "a(", "corrupt": "b(", "answer": "c", "wrong": "d"}
    with pytest.raises(InputError, match=message):
        circuits.make_task(small("gpt2"), [good, good | row], **options)


@pytest.mark.real
def test_gpt2s_own_ids_open_and_another_tokenizers_stop_with_what_they_decode_to(gpt2, tmp_path):
    header = "clean,corrupted,correct_idx,incorrect_idx\n"
    task = circuits.make_task(gpt2, saved(tmp_path, f"{header}{IOI_ROW},5335,1757\n"))
    words = saved(tmp_path, f"clean,corrupt,answer,wrong\n{IOI_ROW},Mary,John\n")
    assert task.digest == circuits.make_task(gpt2, words).digest
    decoded = gpt2.vocabulary.decode([10244]).replace(" ", "·")
    with pytest.raises(InputError, match=rf"\[{decoded}\].*no real probability.*as text"):
        circuits.make_task(gpt2, saved(tmp_path, f"{header}{IOI_ROW},10244,3842\n"))
    with pytest.raises(InputError, match="line 2: .*no token 90000.*another tokenizer"):
        circuits.make_task(gpt2, saved(tmp_path, f"{header}{IOI_ROW},90000,3842\n"))


@pytest.mark.real
@pytest.mark.parametrize("column", ["correct_idx", "label"])
def test_a_file_of_start_years_is_the_greater_than_task(gpt2, tmp_path, column):
    task, decode = circuits.make_task(gpt2, "greater-than"), gpt2.vocabulary.decode
    rows = [
        f"{decode(list(clean[1:]))},{decode(list(corrupt[1:]))},{len(wrong) - 1}"
        for clean, corrupt, wrong in zip(task.clean, task.corrupt, task.wrong, strict=True)
    ]
    path = saved(tmp_path, "\n".join([f"clean,corrupted,{column}", *rows]))
    assert circuits.make_task(gpt2, path).digest == task.digest


@pytest.mark.real
def test_years_that_the_prompts_do_not_bear_out_are_not_taken_for_ids(gpt2):
    rows = [
        {"clean": f"Begun in 17{y}, the war ended in 18", "correct_idx": y} for y in (32, 45, 7)
    ]
    with pytest.raises(InputError, match="no real probability.*greater-than metric"):
        circuits.make_task(gpt2, rows)
    assert len(circuits.make_task(gpt2, rows, metric="greater-than").wrong[0]) == 33


@pytest.mark.real
def test_the_check_shows_tokens_and_warns_of_a_task_that_the_model_cannot_do(gpt2):
    row = {"clean": IOI.format("John"), "corrupt": IOI.format("Tom")}
    right = check_task(gpt2, [row | {"answer": "Mary", "wrong": "John"}])
    swapped = check_task(gpt2, [row | {"answer": "John", "wrong": "Mary"}])
    assert (right.able, right.warnings) == (True, ())
    assert right.frame().loc[0, ["answer", "model_says"]].tolist() == ["[·Mary]", "[·Mary]"]
    assert not swapped.able
    assert "does this task poorly" in str(swapped)
    assert "do not clearly lower the metric" in str(swapped)


def test_the_task_command_takes_columns_and_a_sample(small_folder, tmp_path, capsys):
    path = saved(tmp_path, "Satz;Ziel\na(;b\nab(;c\n")
    command = ["task", str(small_folder("gpt2")), "--task", str(path), "--column", "clean=Satz"]
    assert main([*command, "--column", "answer=Ziel", "-o", str(tmp_path / "out.csv")]) == 0
    assert pd.read_csv(tmp_path / "out.csv")["answer"].tolist() == ["[b]", "[c]"]
    assert main([*command, "--prompts", "1"]) == 0
    assert "Drew 1 of the 2 prompts" in capsys.readouterr().out
