import pytest

from circuits.tasks.readers.spacing import spaced


@pytest.mark.parametrize(
    ("prompt", "answer", "together"),
    [
        ("France's capital is", "Paris", "France's capital is Paris"),
        ("France's capital is ", "Paris", "France's capital is Paris"),
        ("France's capital is ", " Paris ", "France's capital is Paris"),
        ("From 1706 to 17", "07", "From 1706 to 1707"),
        ("From 1706 to 17 ", " 07", "From 1706 to 1707"),
        ("It ended in 19", "45", "It ended in 1945"),
        ("The code is", "07", "The code is 07"),
        ("1 2 3", "4", "1 2 3 4"),
        ("10, 11, 12", "13", "10, 11, 12 13"),
        ("1,2,3,", "4", "1,2,3,4"),
        ("Pi is 3.", "14", "Pi is 3.14"),
        ("1+1=", "2", "1+1=2"),
        ("1 + 1 =", "2", "1 + 1 = 2"),
        ("1+1= ", "2", "1+1= 2"),
        ("1+1=", " 2", "1+1= 2"),
        ("Hello ", ",", "Hello,"),
        ("That is John", "'s", "That is John's"),
        ('He said "', "Hello", 'He said "Hello'),
        ('"Stop,"', "said", '"Stop," said'),
        ('It said "No entry', '"', 'It said "No entry"'),
        ('It said "Go" and "No entry ', '".', 'It said "Go" and "No entry".'),
        ('"Go," she said, and then', '"', '"Go," she said, and then "'),
        ('It said "Go, or', '"Stop', 'It said "Go, or "Stop'),
        ("Run `make test", "`", "Run `make test`"),
        ("It is **very good", "**", "It is **very good**"),
        ("2 * 3", "*", "2 * 3 *"),
        ("Er rief „Halt", "“", "Er rief „Halt“"),
        ("print(", "x", "print(x"),
        ("A well-", "known", "A well-known"),
        ("Answer:\n", "Yes", "Answer:\nYes"),
        ("Answer:", "Yes", "Answer: Yes"),
        ("The end.", "\n", "The end.\n"),
        ("法国的首都是", "巴", "法国的首都是巴"),
    ],
)
def test_an_answer_joins_its_prompt_as_a_writer_would_join_them(prompt, answer, together):
    assert prompt.rstrip(" ") + spaced(prompt, answer) == together
