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


def turns(user, assistant, opening, start="", system=None):
    """A template from what each role's turn looks like, with `#` for its text."""

    def turn(form):
        return "{{ %r + m.content + %r }}" % tuple(form.split("#"))  # noqa: UP031

    system = turn(system) if system else "{{ raise_exception('No system role') }}"
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'system' %}}{system}"
        f"{{% elif m.role == 'user' %}}{turn(user)}{{% else %}}{turn(assistant)}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {opening!r} }}}}{{% endif %}}"
    )


BOS = "{{ bos_token }}"
DATED = BOS + "Today: {{ date_string if date_string is defined else strftime_now('%d %b %Y') }}."
# Written here, each in the shape of a family's: its start token, and what opens a reply.
SHAPES = {
    "llama3": turns("<u>\n\n#<e>", "<a>\n\n#<e>", "<a>\n\n", DATED, "<s>\n\n#<e>"),
    "llama2, mistral": turns("[I] # [/I]", " #<e>", "", BOS, "<S>#</S>"),
    "nemo": turns("[I]#[/I]", "#<e>", "", BOS, "#"),
    "qwen, smollm": turns("<i>user\n#<e>\n", "<i>ai\n#<e>\n", "<i>ai\n", "", "<i>system\n#<e>\n"),
    "gemma": turns("<t>user\n#<e>\n", "<t>model\n#<e>\n", "<t>model\n", BOS),
    "phi3": turns("<u>\n#<e>\n", "<a>\n#<e>\n", "<a>\n", "", "<s>\n#<e>\n"),
    "olmo": turns("<u>\n#\n", "<a>\n#<e>\n", "<a>\n", BOS, "<s>\n#\n"),
    "a name and a colon": turns("User: #\n", "Bot: #\n", "Bot:", "", "#\n"),
    "the same, and a space": turns("User: #\n", "Bot: #\n", "Bot: ", "", "#\n"),
}
# As Mistral's: the system prompt goes inside the last message, and only if that is the user's.
SYSTEM_LAST = (
    BOS + "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}[/I]{% else %}GAP{{ m.content }}<e>{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def chatting(small):
    """`chatting(template)`: a model whose tokenizer has a start token, and that template."""

    def model(template):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = template
        return replace(small("llama"), vocabulary=Vocabulary(tokenizer, VOCAB))

    return model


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
    text = thinker.vocabulary.decode(followed(task))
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


@pytest.mark.parametrize("reply", [None, "It is"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_familys_shape_gives_the_tokens_of_apply_chat_template(chatting, shape, reply):
    model, before = chatting(SHAPES[shape]), [{"role": "user", "content": "Where?"}]
    before = [{"role": "system", "content": "Be brief."}] * (shape != "gemma") + before
    whole = [*before, {"role": "assistant", "content": "It is Paris" if reply else "Paris"}]
    expected = model.vocabulary.tokenizer.apply_chat_template(
        whole, continue_final_message=True, date_string="26 Jul 2024"
    )["input_ids"]
    for answer in ("Paris", " Paris"):
        task = circuits.make_task(model, [{"clean": before, "answer": answer}], reply=reply)
        assert followed(task) == expected
        assert task.start_token == (expected[0] == model.vocabulary.bos)


@pytest.mark.parametrize("gap", ["", " "])
def test_a_system_prompt_that_only_the_opening_holds_goes_with_a_started_reply(chatting, gap):
    model, options = (
        chatting(SYSTEM_LAST.replace("GAP", gap)),
        {"system": "Be brief", "reply": "It is"},
    )
    task = circuits.make_task(model, [{"clean": "Where?", "answer": "Paris"}], **options)
    assert model.vocabulary.decode(followed(task)[1:]) == f"[I]Be brief: Where?[/I]{gap}It is Paris"


def test_a_templates_date_is_fixed_and_recorded_and_can_be_set(chatting, thinker):
    model = chatting(SHAPES["llama3"])
    for date, shown in [(None, "26 Jul 2024"), ("2031-02-03", "03 Feb 2031")]:
        task = circuits.make_task(model, ["Hi"], chat=True, date=date)
        assert f"Today: {shown}" in task.frame()["clean"][0]
        assert task.record()["date"] == (date or "2024-07-26") and task.date in task.notes[-1]
    assert "date" not in circuits.make_task(thinker, ["Hi"], chat=True).record()
    with pytest.raises(InputError, match="Leave the date out"):
        circuits.make_task(thinker, ["Hi"], chat=True, date="2031-02-03")
    with pytest.raises(InputError, match="not a date"):
        circuits.make_task(model, ["Hi"], chat=True, date="03/02/2031")


def test_thoughts_that_are_always_opened_get_a_note_whose_advice_works(chatting):
    model = chatting(turns("<u>#", "<a>#<e>", "<a><think>\n"))
    rows = [{"clean": "Hi", "answer": "yes"}]
    assert (
        "scored inside the model's thoughts" in circuits.make_task(model, rows, chat=True).notes[0]
    )
    task = circuits.make_task(model, rows, reply="</think>\n\n")
    assert model.vocabulary.decode(followed(task)) == "<u>Hi<a><think>\n</think>\n\nyes"
    assert task.notes == ()
