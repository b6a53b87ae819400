"""The reader, without a model: every ordinary way to save a table gives the same rows."""

import csv
import datetime
import gzip
import io
import json

import openpyxl
import pandas as pd
import pytest

from circuits import InputError
from circuits.tasks.bad_rows import skip_or_refuse
from circuits.tasks.readers import files, records
from circuits.tasks.readers.files import parse_table
from circuits.tasks.readers.rows import read_rows

HEADER = ["clean", "corrupt", "answer", "wrong"]
ROWS = [
    ['When Zoë left, "Al" said; to', 'When Zoë left, "Jo" said; to', "NA", "None"],
    ["From 1706 to 17", "From 1701 to 17", "07", "05"],
]
EXPECTED = [(clean, corrupt, (answer,), (wrong,)) for clean, corrupt, answer, wrong in ROWS]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(text, name="task.csv", named=None, encoding=None, skip=False, **options):
    data = text if isinstance(text, bytes) else text.encode()
    rows = read_rows(parse_table(name, data, named or {}, encoding), named or {}, **options)
    skip_or_refuse(name, rows.problems, [row.where for row in rows.rows], skip)
    return rows


def cells(*arguments, **options):
    return [row[1:5] for row in read(*arguments, **options).rows]


CLEAN = table()
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(item) + "\n" for item in OBJECTS)
TABLES = {
    "plain": CLEAN,
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "space after each separator": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": table(lineterminator="\r\n"),
    "old mac": table(lineterminator="\r"),
    "no last line end": CLEAN.rstrip(),
    "header case and spaces": table([["Clean ", "CORRUPTED", "Answer", "Wrong Answer"], *ROWS]),
    "title": "My prompts, version 2\n\n" + CLEAN,
    "title that is a column's name": "Prompts\n" + CLEAN,
    "excel's separator line": "sep=;\n" + table(delimiter=";"),
    "empty rows": table([HEADER, [], ROWS[0], ["", "", "", ""], ["  "], ROWS[1], []]),
    "separator at line ends": table([[*row, ""] for row in (HEADER, *ROWS)]),
    "index column first": table([["", *HEADER], [0, *ROWS[0]], [1, *ROWS[1]]]),
    "reversed, index last": table([[*HEADER[::-1], ""], *[[*row[::-1], 9] for row in ROWS]]),
    "two files joined": table([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "code fence": f"```csv\n{CLEAN}```\n",
    "split accents": CLEAN.replace("ë", "e\u0308"),
    "no-break spaces": CLEAN.replace("From ", "From\u00a0"),
}
JSONS = {
    "lines": LINES,
    "windows, with a byte-order mark": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array": json.dumps(OBJECTS, indent=2),
    "commas between lines": LINES.replace("\n", ",\n"),
    "key case": LINES.replace('"clean"', '"Clean"', 1),
    "comment": "// my task\n" + LINES,
    "wrapped": json.dumps({"seq_labels": ["a"], "Prompts": OBJECTS}, indent=1),
    "wrapped one by one": json.dumps([{"prompts": [item]} for item in OBJECTS]),
    "a list for each column": json.dumps(pd.DataFrame(OBJECTS).to_dict("list")),
}


@pytest.mark.parametrize("name", ["task.csv", "TASK.CSV", "task.txt", "task"])
@pytest.mark.parametrize("variant", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(variant, name):
    assert cells(TABLES[variant], name) == EXPECTED


@pytest.mark.parametrize("variant", JSONS)
def test_json_reads_the_same_however_it_was_saved(variant):
    assert cells(JSONS[variant], "task.jsonl") == EXPECTED


def test_json_lines_are_known_by_their_content_too():
    assert cells(LINES, "task.txt") == EXPECTED


def test_a_text_file_is_one_prompt_a_line_whatever_it_holds():
    prompts = ['"Hello," she said', "a,b;c\td", "The answer, text and all", "x\u2028y", "[1, 2]"]
    rows = read("\r\n\r\n".join(prompts), "task.txt").rows
    assert [row.clean for row in rows] == prompts
    assert rows[-1].where == "line 9"


def test_a_text_files_first_line_is_a_header_only_if_it_is_plainly_one():
    assert [row.clean for row in read("clean\tid\nA, b\t1\n", "t.txt").rows] == ["A, b"]
    assert len(read("Clean, dry towels are\nA, b\n", "t.txt").rows) == 2


def test_a_single_column_keeps_its_commas_quoted_or_not():
    rows = read('clean\nWell, well; then\n"Yes, ""quoted"""\n').rows
    assert [row.clean for row in rows] == ["Well, well; then", 'Yes, "quoted"']


def test_an_answers_own_leading_space_survives_unquoted():
    assert cells("clean,answer\n1+1=, 2\n") == [("1+1=", None, (" 2",), None)]


def test_a_leading_space_is_kept_only_if_every_prompt_has_one():
    text = "clean,corrupted\n Oslo is, Rome is\n Bern is, Lima is\n"
    assert cells(text)[0][:2] == (" Oslo is", " Rome is")
    assert cells(text.replace(" Bern", "Bern"))[0][:2] == ("Oslo is", "Rome is")


def test_lists_of_answers_read_as_pandas_writes_them():
    rows = read(table([HEADER, ["a", "b", ["is", "it's"], ["are"]], ["c", "d", "[", "[x]"]]))
    assert [row[3:5] for row in rows.rows] == [(("is", "it's"), ("are",)), (("[",), ("[x]",))]
    assert rows.listed


def test_what_was_passed_over_is_noted():
    notes = " ".join(read("Title\nprompt,corupt\nThe sky,The sea\n").notes)
    assert "above the header on line 2" in notes
    assert "prompt as clean" in notes
    assert "not used: corupt" in notes


def test_the_user_can_name_columns_and_switch_one_off():
    text = "Satz;clean;Ziel;wrong\nDer Himmel;yes;blau;rot\n"
    named = {"clean": "satz", "answer": "Ziel", "wrong": None}
    assert cells(text, named=named) == [("Der Himmel", None, ("blau",), None)]


@pytest.mark.parametrize("spelling", ["5335", "5335.0", "5.335E+03", " 5335 ", "[5335]"])
def test_ids_read_as_spreadsheets_write_them(spelling):
    assert cells(f"clean,correct_idx\nThe sky,{spelling}\n") == [
        ("The sky", None, ((5335,),), None)
    ]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx", "0,a,b,c,11,22"),
        ("clean,corrupted,clean_answer_idx,corrupted_answer_idx,label", "a,b,11,22,1"),
        ("clean,corrupted,answers,answers_idx,corrupted_answers_idx", "a,b,['c'],[11],[22]"),
        ("clean,corrupted,country_idx,corrupted_country_idx", "a,b,11,22"),
    ],
)
def test_other_tools_id_columns_open_as_they_are(header, row):
    assert cells(f"{header}\n{row}\n") == [("a", "b", ((11,),), ((22,),))]


def test_mibs_nested_rows_open_as_they_are():
    row = {
        "prompt": "a",
        "choices": ["Al", "Jo"],
        "metadata": {"indirect_object": "Al", "subject": "Jo"},
        "s2_io_flip_counterfactual": {"prompt": "b", "choices": ["Al", "Jo"]},
    }
    assert cells(json.dumps(row), "ioi.jsonl") == [("a", "b", ("Al",), ("Jo",))]


@pytest.mark.parametrize("column", ["correct_idx", "label"])
def test_numbers_are_years_only_where_every_prompt_bears_it_out(column):
    text = f"clean,{column}\nFrom 1707 to 17,7\nFrom the year 1243 to the year 12,43\n"
    assert read(text).years
    assert not read(text.replace(",43", ",44")).years
    assert read(text.replace(",43", ",44"), metric="greater-than").years


def test_a_number_is_text_after_text_and_an_id_after_ids():
    text = '{"clean": "2 + 2 =", "answer": 4}\n{"clean": [5, 6], "answer": 4}'
    assert [row.answer for row in read(text, "t.jsonl").rows] == [("4",), ((4,),)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "mac_roman"])
def test_another_encoding_is_named_as_the_cause(encoding):
    for text in (CLEAN, "é\n" + LINES):
        with pytest.raises(InputError, match="UTF-8 encoding"):
            read(text.encode(encoding))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "no prompts"),
        ("t.csv", "clean,answer\n", "no prompts"),
        ("t.csv", "a,b\n1,2\n", "no column named clean; it has: a, b"),
        ("t.csv", "corrupt,answer\n1,2\n", "no column named clean"),
        ("t.csv", "clean,wrong\na,b\n", "wrong answers but no right"),
        ("t.csv", "clean,Clean\na,b\n", "two columns called clean"),
        ("t.csv", 'clean,answer\n"a\nb",c\n,d\n', "line 4: clean is empty"),
        ("t.csv", "Title\nclean,answer\na,b\nc\n", "line 4: answer is empty"),
        ("t.csv", "clean,answer\na,b\nWell, then,c\n", "line 3: .*more cells.*double quotes"),
        ("t.csv", "clean,answer,\nWell, then,c,\n", "line 2: .*more cells"),
        ("t.csv", 'clean,answer\n"a,b\nc,d\n', "line 2: its double quotes do not pair"),
        ("t.csv", 'clean\n"Hello," she said\n', "line 2: its double quotes"),
        ("t.csv", "a,b,c\nd,e,f\nclean,corrupt,answer\ng,h,i\n", "rows above its header"),
        ("t.csv", "clean;correct_idx\na;5.000\n", "line 2: correct_idx is '5.000'"),
        ("t.csv", "clean,correct_idx\na,nan\n", "not a whole number"),
        ("t.jsonl", '{"clean": "a"}\n{"clean": "b",}', "line 2, column .*not valid JSON"),
        ("t.jsonl", '{"clean": "a", "answer": "b"}\n{"clean": "c"}', "line 2: answer is empty"),
        ("t.jsonl", '{"clean": [1, 2.5]}', "line 1: clean .* not a prompt"),
        ("t.jsonl", '{"clean": "a", "answer": true}', "line 1: answer .* not an answer"),
        ("t.jsonl", '{"clean": "a", "Clean": "b"}', "two fields are called clean"),
        ("t.json", '[{"clean": "a"}, {"clean": 5}]', "item 2: clean"),
    ],
)
def test_a_fault_is_named_with_its_place(name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_a_named_column_that_is_missing_lists_the_columns():
    with pytest.raises(InputError, match="no column 'goal' to use as answer.*clean, corrupt"):
        read(CLEAN, named={"answer": "goal"})


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("t.txt", lambda: "a b\n" * (records.MAX_ROWS + 1), "over 100,000 rows"),
        ("t.txt", lambda: "\n" * (files.MAX_LINES + 1), "over 2,000,000 lines"),
        ("t.txt", lambda: bytes(records.MAX_BYTES + 1), "limit of 100 MB"),
        ("t.csv", lambda: "clean\n" + "a" * 200_000, "cell is over"),
        ("t.jsonl", lambda: json.dumps({f"c{i}": 1 for i in range(1001)}), "over 1,000 columns"),
        ("t.jsonl", lambda: '{"a":' * 21 + "1" + "}" * 21, "nested over 20"),
        ("t.jsonl", lambda: "[" * 200_000, "nested over 20"),
        ("t.jsonl", lambda: '{"clean": ' + "9" * 5000 + "}", "number is too long"),
    ],
)
def test_input_past_a_limit_is_refused(name, make, message):
    with pytest.raises(InputError, match=message):
        read(make(), name)


def workbook(rows, *other_sheets):
    book = openpyxl.Workbook()
    for index, sheet in enumerate((*other_sheets, rows)):
        page = book.create_sheet(f"Sheet {index}")
        for row in sheet:
            page.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


SHEETS = {
    "plain": [HEADER, *ROWS],
    "header case": [["Clean ", "CORRUPTED", "Answer", "Wrong Answer"], *ROWS],
    "title and empty rows": [["My prompts, version 2"], [], HEADER, ROWS[0], [], [" "], ROWS[1]],
    "starts at B2": [[], *([None, *row] for row in (HEADER, *ROWS))],
}


@pytest.mark.parametrize("variant", SHEETS)
def test_a_workbook_reads_as_its_csv_does(variant):
    assert cells(workbook(SHEETS[variant]), "Task.XLSX") == EXPECTED


def test_the_sheet_with_the_prompts_is_read_and_the_others_are_named():
    rows = read(workbook([[], HEADER, *ROWS], [["Read me", "first"]]), "task.xlsx")
    assert [row.where for row in rows.rows] == ["row 3", "row 4"]
    assert "Read the sheet Sheet 1, and not: Sheet 0." in rows.notes


def test_a_spreadsheets_numbers_are_text_and_its_dates_and_booleans_are_bad_rows():
    answers = [4, 2.5, True, datetime.date(2024, 3, 4)]
    rows = read(
        workbook([["clean", "answer"], *(["a b", a] for a in answers)]), "t.xlsx", skip=True
    )
    assert [row.answer for row in rows.rows] == [("4",), ("2.5",)]
    assert [(p.where, "Text format" in p.message) for p in rows.problems] == [
        ("row 4", True),
        ("row 5", True),
    ]


@pytest.mark.parametrize("variant", ["plain", "semicolons", "title", "empty rows", "windows"])
def test_a_gzipped_file_reads_as_the_file_does(variant):
    assert cells(gzip.compress(TABLES[variant].encode()), "task.CSV.gz") == EXPECTED
    assert cells(gzip.compress(LINES.encode()), "task.jsonl.gz") == EXPECTED


def test_parquet_keeps_text_lists_positions_and_messages():
    frame = pd.DataFrame([*OBJECTS, dict.fromkeys(HEADER)]).rename(columns=str.upper)
    assert cells(frame.to_parquet(), "task.parquet") == EXPECTED
    assert cells(frame.set_index("CLEAN").to_parquet(), "task.parquet") == EXPECTED
    nested = [
        {"messages": [{"role": "user", "content": "a b"}], "answers": ["c", "d"], "positions": p}
        for p in ({"first": "a"}, {"Second": "b"})
    ]
    lines = "\n".join(map(json.dumps, nested))
    expected = [row[1:] for row in read(lines, "t.jsonl").rows]
    assert [row[4] for row in expected] == [(("first", "a"),), (("Second", "b"),)]
    for name, data in (("t.parquet", pd.DataFrame.to_parquet), ("t.csv", pd.DataFrame.to_csv)):
        assert [row[1:] for row in read(data(pd.DataFrame(nested)), name).rows] == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac_roman", "utf-8", "UTF-8-sig"])
def test_a_named_encoding_is_read(encoding):
    assert cells(CLEAN.encode(encoding), encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("t.csv", "klingon", "Unknown encoding 'klingon'"),
        ("t.csv", "base64", "Unknown encoding"),
        ("t.csv", "ascii", "not ascii text"),
        ("t.xlsx", "cp1252", "no encoding to choose"),
        ("t.xlsx", None, "cannot be read as an Excel workbook"),
        ("t.parquet", None, "cannot be read as Parquet"),
        ("t.csv.gz", None, "cannot be unpacked"),
        ("t.xls", None, "format that is not read.*xlsx"),
    ],
)
def test_a_wrong_encoding_or_format_is_named(name, encoding, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, name, encoding=encoding)


@pytest.mark.parametrize("title", ["", "My prompts\n\n", "My prompts{0}\n{0}\n"])
def test_a_tab_delimited_text_file_with_unknown_headers_gets_the_message_of_its_csv(title):
    messages = []
    for name, separator in (("t.csv", ","), ("t.txt", "\t")):
        text = (title + "Satz{0}Das Ziel\nDer Himmel ist{0}blau\nGras ist{0}grün\n").format(
            separator
        )
        with pytest.raises(InputError, match="no column named clean; it has: satz, das_ziel") as e:
            read(text, name)
        messages.append(str(e.value).removeprefix(name))
    assert messages[0] == messages[1]


def test_prose_with_indents_or_a_stray_tab_is_still_prose():
    assert len(read("\tOne day\n\tThe next\nA\tB\nThe last\nof all\n", "t.txt").rows) == 5


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("title", ["", "My prompts\n"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_a_column_that_may_hold_unread_answers_is_named(name, title, separator):
    rows = read(title + "Prompt,Expected word\nThe sky is,blue\n".replace(",", separator), name)
    assert ([row.clean for row in rows.rows], rows.unread) == (["The sky is"], ("expected_word",))


@pytest.mark.parametrize(
    ("text", "options", "unread"),
    [
        ("prompt,\na,b\n", {}, ("column_2",)),
        (",prompt,notes\n0,a,\n", {}, ()),
        ("Unnamed: 0,prompt\n0,a\n", {}, ()),
        ("prompt,answer,notes\na,b,c\n", {}, ()),
        ("prompt,answer,notes\na,,c\n", {}, ("notes",)),
        ("prompt,notes\na,c\n", {"metric": "next-token"}, ()),
        ("prompt,notes\na,c\n", {"metric": "kl"}, ("notes",)),
        ("prompt,notes\na,c\n", {"named": {"answer": None}}, ()),
    ],
)
def test_answers_are_unread_only_where_none_were_found_or_ruled_out(text, options, unread):
    assert read(text, **options).unread == unread


def test_newly_known_names_do_not_change_a_table_that_already_had_answers():
    text = "prompt,answer,target_true,target_new\na,b,c,d\n"
    assert cells(text) == [("a", None, ("b",), None)]


def test_bad_rows_are_all_counted_by_cause_in_a_few_lines():
    text = "clean,answer\n" + "a,b\nc,\nd,\ne, f,g\n" * 500
    with pytest.raises(InputError) as error:
        read(text)
    first, empty, wide, remedy = str(error.value).splitlines()
    assert first == "task.csv: 1,500 of 2,000 rows cannot be used."
    assert empty.startswith("- 1,000 with an empty cell (line 3; line 4; line 7; …)")
    assert wide.startswith("- 500 with too many cells (line 5; line 9; line 13; …)")
    assert "other 500 prompts, use skip_bad_rows=True" in remedy
    assert len(read(text, skip=True).rows) == 500


def test_a_broken_line_of_json_lines_is_a_bad_row_but_broken_json_stops_the_file():
    rows = read(LINES + '{"clean": "cut o\n' + LINES, "t.jsonl", skip=True)
    assert (len(rows.rows), [problem.cause for problem in rows.problems]) == (4, ["invalid JSON"])
    with pytest.raises(InputError, match="not valid JSON"):
        read(json.dumps(OBJECTS, indent=1)[:-20], "t.json", skip=True)


def test_a_skipped_row_does_not_turn_years_into_token_ids():
    assert read("clean,correct_idx\nFrom 1707 to 17,7\nFrom 1243 to 12,\n", skip=True).years


def far_corner():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD90000"] = "clean", "stray"
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def one_text_many_times():
    return pd.DataFrame({"clean": pd.Categorical(["a" * 10**6] * 101)}).to_parquet()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("t.csv.gz", lambda: gzip.compress(bytes(records.MAX_BYTES + 1), 1), "limit of 100 MB"),
        ("t.xlsx", far_corner, "spans over 10,000,000 cells"),
        ("t.parquet", lambda: pd.DataFrame({"clean": [1] * 100_001}).to_parquet(), "100,000 rows"),
        ("t.parquet", one_text_many_times, "limit of 100 MB"),
    ],
)
def test_a_small_file_that_unpacks_past_a_limit_is_refused(name, make, message):
    with pytest.raises(InputError, match=message):
        read(make(), name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", '[["1+0=", 1], ["a, b", "2"]]'),
        ("t.jsonl", '["1+0=", 1]\n["a, b", "2"]\n'),
        ("t.csv", '1+0=,1\n"a, b",2\n'),
        ("t.txt", "\n1+0=\t1\na, b\t2"),
        ("t.csv", '1,2\n1+0=,1\n"a, b",2\n'),
    ],
)
def test_columns_with_no_names_are_given_by_number(name, text):
    named = {"clean": "1", "answer": "2"}
    rows = read_rows(parse_table(name, text.encode(), named), named).rows
    assert [(row.clean, row.answer) for row in rows] == [("1+0=", ("1",)), ("a, b", ("2",))]


def test_a_known_header_is_never_read_as_a_row_of_numbered_columns():
    named = {"clean": "1"}
    with pytest.raises(InputError, match="no column '1'.*prompt, goal"):
        read_rows(parse_table("t.csv", b"prompt,goal\na b,c\n", named), named)


@pytest.mark.parametrize(
    ("choices", "keys", "answers"),
    [
        ({"label": ["1", "2"], "text": ["x", "y"]}, [1, "0"], ["2", "1"]),
        ({"label": ["A", "2"], "text": ["x", "y"]}, ["A", "2"], ["A", "2"]),
        (["x", "y"], [0, "n/a", 1], ["x", "y"]),
    ],
)
def test_a_key_counts_the_choices_from_0_unless_the_keys_are_labels(choices, keys, answers):
    lines = [json.dumps({"prompt": "a b", "choices": choices, "answerKey": key}) for key in keys]
    assert [row.answer for row in read("\n".join(lines), "t.jsonl", skip=True).rows] == list(
        zip(answers)
    )
