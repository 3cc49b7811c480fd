import pytest

from vlm_demo.tasks.transcribe.page import is_looping, words_of

ROW = "<tr><td>Bolt M8</td><td>0.40</td></tr>\n"
PAGE = "Parts list\n" + "Bolt M8 0.40\n" * 40


@pytest.mark.parametrize(
    "text",
    [
        "Contents " + ". " * 150,
        "".join(f"Chapter {n} {'.' * 90} {n}\n" for n in range(60)),
        "<table>" + ROW * 40,
        "<table>" + ROW * 40 + ROW[:11],
        "|  |  |  |  |\n" * 60,
    ],
)
def test_what_a_page_really_repeats_is_no_loop(text):
    assert not is_looping(text, lambda: words_of(PAGE))


@pytest.mark.parametrize(
    "text",
    [
        "Contents " + ". " * 600,
        "Parts list" + "\n" * 1200,
        "<table>" + ROW * 80,
        "Parts list " + "and so it went on " * 20,
        "Parts list " + "and so it went on\\n" * 20,
        "零件" + "表格内容" * 100,
        "|  |  |  |  |\n" * 200,
    ],
)
def test_more_repeats_than_the_page_holds_are_a_loop(text):
    assert is_looping(text, lambda: words_of(PAGE))
