"""Chat prompts are the tokens that the model's own template gives."""

from dataclasses import replace

import pytest

import circuits
from circuits import InputError
from circuits.models.vocabulary import Vocabulary
from tests.support.small_models import VOCAB, byte_tokenizer

SYSTEM = {"role": "system", "content": "Answer the user in a word."}
ASKED = {"role": "user", "content": "Name the capital of Kenya."}
STARTED = {"role": "assistant", "content": "The capital is"}
THINKING = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>\n{{ m.content | trim }}.\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>\n<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(small):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = THINKING
    return replace(small("qwen3"), vocabulary=Vocabulary(tokenizer, VOCAB))


def followed(task):
    (answer,) = task.answers[0]
    return [*task.clean[0], *(answer if isinstance(answer, tuple) else [answer])]


@pytest.mark.real
@pytest.mark.parametrize(
    ("row", "options", "before", "reply"),
    [
        ({"clean": ASKED["content"] + " "}, {"chat": True}, [ASKED], "Nairobi"),
        ({"clean": ASKED["content"], "answer": " Nairobi"}, {"chat": True}, [ASKED], "Nairobi"),
        ({"messages": [SYSTEM, ASKED]}, {}, [SYSTEM, ASKED], "Nairobi"),
        ({"clean": [ASKED, STARTED, ASKED]}, {"chat": True}, [ASKED, STARTED, ASKED], "Nairobi"),
        ({"clean": [ASKED, STARTED]}, {}, [ASKED], "The capital is Nairobi"),
        (
            {"clean": ASKED["content"]},
            {"system": SYSTEM["content"], "reply": "The capital is "},
            [SYSTEM, ASKED],
            "The capital is Nairobi",
        ),
    ],
)
def test_a_prompt_and_its_answer_are_the_templates_own_tokens(smol, row, options, before, reply):
    task = circuits.make_task(smol, [{"answer": "Nairobi"} | row], **options)
    whole = [*before, {"role": "assistant", "content": reply}]
    assert followed(task) == smol.vocabulary.tokenizer.apply_chat_template(whole)["input_ids"][:-2]


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "options"),
    [("Name it", {"chat": True}), ("Name it", {"system": "Be brief."}), ([SYSTEM, ASKED], {})],
)
def test_what_comes_before_the_users_words_is_not_scored(smol, prompt, options):
    task = circuits.make_task(smol, [prompt], **options)
    assert smol.vocabulary.decode(list(task.clean[0][task.first_scored + 1 :])).startswith("Name")


@pytest.mark.real
def test_a_position_is_looked_for_in_the_users_words_and_not_the_templates(smol, named):
    positions = {"who": "assistant", "second": 1}
    row = {"clean": "Thank your assistant now", "positions": positions}
    task = circuits.make_task(smol, [row], chat=True)
    assert (named(task)["second"], named(task)["who+1"]) == (" your", " now")


@pytest.mark.real
def test_a_template_may_be_messages_with_slots_in_each(smol, named):
    template = [{"role": "user", "content": "{land}?"}, STARTED | {"content": "In {land} it is"}]
    values = [{"land": "Peru", "answer": "Lima"}, {"land": "Japan", "answer": "Tokyo"}]
    task = circuits.make_task(smol, values, templates=template)
    assert task.frame()["corrupt"][0].endswith(
        "Japan?<|im_end|>\n<|im_start|>assistant\nIn Japan it is"
    )
    assert (named(task)["land1"], named(task)["land2"]) == ("Peru", " Peru")


@pytest.mark.parametrize(("reply", "ending"), [(None, "yes"), ("So", "So yes")])
def test_the_answer_is_scored_after_the_empty_thoughts(thinker, reply, ending):
    task = circuits.make_task(thinker, [{"clean": "Hi", "answer": "yes"}], chat=True, reply=reply)
    text = thinker.vocabulary.decode(followed(task)[1:])
    assert text == f"<user>\nHi.\n<assistant>\n<think></think>\n{ending}"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([SYSTEM, ASKED], {}, "leaves out the message from 'system'"),
        ([SYSTEM, ASKED], {"system": "Be brief."}, "its own system message"),
        ([ASKED, STARTED], {"reply": "Well"}, "its own assistant message"),
        ([ASKED | {"content": [{"type": "text"}]}], {}, "not a list of messages"),
        ([ASKED | {"tool_calls": [{"name": "f"}]}], {}, "not a list of messages"),
        ([5, 6], {"chat": True}, "token ids cannot go in a chat template"),
    ],
)
def test_messages_that_would_not_be_read_as_given_are_refused(thinker, prompt, options, message):
    with pytest.raises(InputError, match=message):
        circuits.make_task(thinker, [{"clean": prompt}], **options)


def test_messages_need_a_model_with_a_chat_template(small):
    with pytest.raises(InputError, match="no chat template"):
        circuits.make_task(small("gpt2"), [ASKED])
