import json

import pytest

from vlm_demo.tasks.batch.cells import plain_cell, safe_cell
from vlm_demo.tasks.batch.results import Format


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "＝1", "+15"])
def test_a_cell_never_starts_a_formula(text):
    assert safe_cell(text).startswith("'")
    assert plain_cell(safe_cell(text)) == text


def test_other_cells_stay_as_they_are_unless_a_semicolon_could_start_one():
    texts = ["-5.2", "-1,250.5%", "-12,5", "a = b", "Items:\n- tea"]
    assert [safe_cell(text) for text in texts] == texts
    assert safe_cell("a;=1+1") == "a;'=1+1"


def test_a_row_is_one_line_of_unescaped_text():
    row = {"predict": "é\u2028\x85\n"}
    [line] = Format("a.jsonl").line(row).decode().splitlines()
    assert "é" in line
    assert json.loads(line) == row
