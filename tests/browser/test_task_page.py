import pytest

pytestmark = pytest.mark.browser


def type_in_cell(tab, row, text):
    """The table is a canvas, so a cell of its first column is found by position."""
    grid = tab.page.locator('[data-testid="stDataFrame"]').first
    cell, box = grid.get_by_test_id(f"glide-cell-1-{row}"), tab.page.locator("#portal textarea")
    cell.wait_for(state="attached")

    def opens():
        grid.click(position={"x": 200, "y": 52 + 35 * row}, delay=50)
        tab.comes_true(lambda: cell.get_attribute("aria-selected") == "true", seconds=5)
        # A click on a selected cell opens it, and Enter would then shut it again.
        if not tab.comes_true(box.count, seconds=1):
            tab.page.keyboard.press("Enter")
        return tab.comes_true(box.count, seconds=5)

    assert any(opens() for _ in range(4))  # a key is lost if the grid has yet to take the focus
    box.fill(text)
    tab.page.wait_for_timeout(200)
    box.press("Enter")
    return tab.settle()


def shows(tab, tokens):
    """A code block is drawn a moment after the script has finished."""
    block = tab.page.locator('[data-testid="stCode"]').filter(has_text="clean").first
    return tokens in block.inner_text()


def test_an_uploaded_file_is_mapped_and_outlives_a_reload_and_a_change_of_model(tab, small_folder):
    tab.open("task", model=small_folder("gpt2"), task="file")
    tab.upload("mine.csv", b"Satz;corrupt;answer\r\n**a**(;**b**(;c\r\n")
    assert "no column named clean" in tab.errors()[0] and "under Columns" in tab.errors()[0]
    tokens = "[*][*][a][*][*][(]"
    assert shows(tab.fill("Column for clean", "satz"), tokens)

    tab.follow("Model and study").fill("Any other hub name", str(small_folder("llama")))
    assert "mine.csv: 1 prompt" in tab.follow("Patching").reload().text()
    assert shows(tab.follow("Change the task"), tokens) and "In use: mine.csv" in tab.text()

    assert "mine.csv" not in tab.press("Remove").text() + tab.sidebar()
    assert shows(tab.back(), tokens)


def test_edits_to_the_table_are_kept_across_pages_and_undone_by_back(tab, small_folder):
    rows = tab.study.keep_input(b'[{"clean": "Paris is in"}, {"clean": "Rome is in"}]')
    tab.open("task", model=small_folder("gpt2"), task="table", task_table=rows)
    assert shows(type_in_cell(tab, 0, "Lisbon is in"), "[L][i][s][b]")
    assert shows(tab.follow("Scores").reload().follow("Task"), "[L][i][s][b]")
    assert shows(type_in_cell(tab, 0, "Porto is in"), "[P][o][r][t]")
    assert shows(tab.back(), "[L][i][s][b]")


def test_typed_prompts_survive_a_look_at_another_task(tab, small_folder):
    tab.open("task", model=small_folder("gpt2"), task="typed")
    assert "3 prompts" in tab.write("Prompts, one a line", "one\n\ntwo\nthree").text()
    assert "8 prompts" in tab.fill("Task", "induction").text()
    assert shows(tab.fill("Task", "My own text"), "[o][n][e]")
