import pytest

pytestmark = pytest.mark.browser


def upload(tab, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    tab.page.locator("input[type=file]").first.set_input_files(file)
    return tab.settle()


def type_in_cell(tab, row, text):
    """The table is a canvas, so a cell of its first column is found by position."""
    grid = tab.page.locator('[data-testid="stDataFrame"]').first.bounding_box()
    tab.page.mouse.click(grid["x"] + 200, grid["y"] + 52 + 35 * row, delay=50)
    tab.page.wait_for_timeout(300)
    tab.page.keyboard.press("Enter")
    box = tab.page.locator("#portal textarea")
    box.fill(text)
    tab.page.wait_for_timeout(200)
    box.press("Enter")
    return tab.settle()


def shows(tab, tokens):
    """A code block is drawn a moment after the script has finished."""
    block = tab.page.locator('[data-testid="stCode"]').filter(has_text="clean").first
    return tokens in block.inner_text()


def reload(tab):
    tab.page.reload()
    tab.page.locator("h1").wait_for()
    return tab.settle()


def test_an_uploaded_file_is_checked_and_follows_the_user(tab, small_folder):
    tab.open("discover", model=small_folder("gpt2"), task="file")
    upload(tab, "mine.csv", "Satz;corrupt;answer\r\n**a**(;**b**(;c\r\n")
    assert "no column named clean" in tab.errors()[0]
    tab.press("Task options").fill("Column for clean", "satz")
    tab.page.keyboard.press("Escape")
    tokens = "[*][*][a][*][*][(]"
    assert shows(tab, tokens)
    assert "does this task poorly" in tab.text()
    assert shows(tab.follow("Patching"), tokens)
    assert shows(reload(tab), tokens)


def test_edits_to_the_table_are_kept_while_a_row_is_wrong_and_across_pages(tab, small_folder):
    tab.open("discover", model=small_folder("gpt2"), task="table")
    assert "row 1" in tab.errors()[0]  # the example's answers are many bytes long
    tab.press("Task options").fill("Metric", "next-token")
    tab.page.keyboard.press("Escape")
    assert "Reword one" in tab.errors()[0]
    type_in_cell(tab, 0, "The town of Lisbon is the capital of")
    assert "row 2: the clean prompt" in tab.errors()[0]
    tab.follow("Patching")
    type_in_cell(tab, 1, "The town of Porto is the capital of")
    assert "row 5: the clean prompt" in tab.errors()[0]  # rows 3 and 4 line up already
    assert "row 5: the clean prompt" in reload(tab).errors()[0]


def test_typed_prompts_survive_a_look_at_another_task(tab, small_folder):
    tab.open("discover", model=small_folder("gpt2"), task="typed")
    box = tab.page.get_by_label("Prompts, one a line")
    box.fill("one\n\ntwo\nthree")
    box.press("Control+Enter")
    assert "3 prompts" in tab.settle().text()
    assert "one token each" in tab.fill("Task", "ioi").errors()[0]
    assert shows(tab.fill("Task", "My own text"), "[o][n][e]")
