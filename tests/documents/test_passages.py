"""Pages cut into passages, and the passage and column that a question asks for."""

import pymupdf
import pytest

from tests.support.reports import PROSE, draw_table, write_report
from vlm_demo.documents.matches import find_matches, without_subject
from vlm_demo.documents.passages import passages_of
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.media.file import Word


@pytest.fixture
def cut(user_files):
    def passages(path, page=1):
        media = user_files.open(user_files.attach(path, path.name), {}).media
        return passages_of(media.words(page), media.size(page))

    return passages


@pytest.fixture
def table(tmp_path, cut):
    def make(rows, edges, over=()):
        with pymupdf.open() as document:
            page = document.new_page()
            for x, text in over:
                page.insert_text((x, 126), text, fontsize=10)
            draw_table(page, rows, edges=edges)
            document.save(tmp_path / "table.pdf")
        return cut(tmp_path / "table.pdf")

    return make


def best(question, passages, context=""):
    return find_matches(question, {1: passages}, Matcher(), context)[0].text


@pytest.mark.parametrize("rotation", [0, 90, 270])
def test_each_value_stands_beside_its_headers(tmp_path, cut, rotation):
    passages = cut(write_report(tmp_path / "a.pdf", rotation=rotation), 5)
    rows = [passage for passage in passages if passage.kind == "row"]
    assert len(rows) == 5
    assert rows[0].text == "Cash — January 28, 2023: $1,874; January 29, 2022: $2,936"
    assert rows[0].heading == "Balance sheet"


def test_a_rows_box_reaches_from_its_headers_to_itself(tmp_path, cut):
    *_, goodwill, _ = cut(write_report(tmp_path / "a.pdf"), 5)
    assert goodwill.box == pytest.approx((60 / 612, 130 / 792, 500 / 612, 213 / 792), abs=0.005)


def test_prose_stays_whole(tmp_path, cut):
    assert [passage.text for passage in cut(write_report(tmp_path / "a.pdf"), 2)] == [PROSE]


@pytest.mark.parametrize(
    ("question", "context", "text"),
    [
        ("Total current assets in FY2023?", "", "Total current assets — January 28, 2023: 8,802"),
        ("What were total assets in 2022?", "", "Total assets — January 29, 2022: 17,504"),
        ("What were the inventorys in 2022?", "", "Inventories — January 29, 2022: 5,965"),
        ("What was goodwil in 2023?", "", "Goodwill — January 28, 2023: 1,383"),
        ("And in 2022?", "What was goodwill in 2023?", "Goodwill — January 29, 2022: 1,384"),
        ("And cash?", "What was goodwill in 2023?", "Cash — January 28, 2023: $1,874"),
        ("Goodwill?", "", "Goodwill — January 28, 2023: 1,383; January 29, 2022: 1,384"),
    ],
)
def test_a_question_finds_its_row_and_column(tmp_path, cut, question, context, text):
    assert best(question, cut(write_report(tmp_path / "a.pdf"), 5), context) == text


def test_a_header_over_several_columns_names_them_all(table):
    rows = [("", "Units", "Price", "Units", "Price"), ("Ladders", "11", "12", "13", "14")]
    passages = table(rows, (260, 330, 430, 500), over=[(272, "North"), (442, "South")])
    assert best("The price of ladders in the south?", passages) == "Ladders — South Price: 14"


def test_a_year_is_not_the_change_since_that_year(table):
    rows = [("", "2024", "2023", "2024 zu 2023"), ("Umsatz", "1.250,5", "980,0", "27,6 %")]
    passages = table(rows, (260, 360, 500))
    assert best("Wie hoch war der Umsatz im Jahr 2023?", passages) == "Umsatz — 2023: 980,0"


def test_a_table_of_words_has_rows_too(table):
    rows = [("Tool", "Maker", "Colour")]
    rows += [(tool, f"{tool}s Limited", "grey") for tool in ("Saw", "Drill", "Plane", "File")]
    passages = table(rows, (300, 500))
    assert best("Who is the maker of the drill?", passages) == "Drill — Maker: Drills Limited"


def test_long_text_without_spaces_is_cut_at_its_sentences():
    line = "公司成立于里昂并且生产梯子。" * 3
    words = [Word(line, (0.1, 0.1 + n / 50, 0.9, 0.115 + n / 50)) for n in range(10)]
    passages = passages_of(words, (600, 800))
    assert len(passages) > 2
    assert "".join(each.text for each in passages).replace(" ", "") == line * 10


def test_a_sentence_that_lists_years_is_a_row():
    sentence = "Rent was $7.5 million, $6 million and $5 million in 2015, 2014 and 2013."
    passages = passages_of([Word(sentence, (0.1, 0.1, 0.9, 0.12))], (600, 800))
    assert best("What was the rent in 2014?", passages) == "Rent was — 2014: $6 million"


def test_the_documents_own_subject_picks_no_row():
    texts = ["Quill Ladders", "Quill sales", "Quill in Lyon", "Lyon sales"]
    kept = without_subject("What were Quill sales in Lyon?", texts)
    assert kept.split() == ["What", "were", "sales", "in", "Lyon?"]
