import pytest

from tests.support.search import ranked
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.ranking import PageIndex


def index_of(texts, labels=()):
    labels = dict(enumerate(labels, 1))
    pages = {n: PageText(text, labels.get(n, "")) for n, text in enumerate(texts, 1)}
    return PageIndex(pages, len(texts))


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("本公司二〇一八年的营业\n收入增长了", "营业收入是多少？"),
        ("当社のデータセンターは東京にあります", "ﾃﾞｰﾀｾﾝﾀｰはどこ"),
        ("Le bénéfice de la société", "benefice"),
        ("Zurich und Lodz, Strasse", "Łódź"),
        ("Die Straße", "STRASSE"),
        ("The ﬁnancial depre-\nciation", "financial depreciations"),
        ("Results for 2018", "FY2018"),
        ("Выручка компании выросла", "Что с выручкой?"),
        ("Die Kündigung ist bis zum Ende des Monats für uns möglich", "Kündigungen"),
        ("Advertising expense", "advertsing"),
    ],
)
def test_a_page_is_found_however_its_words_are_written(text, question):
    others = ["员工人数和办公地点", "従業員の数", "Nothing else"]
    assert ranked(index_of([*others, text]), question).pages[0] == 4


def test_a_document_or_a_question_with_no_words_matches_nothing():
    assert ranked(index_of(["", "..."]), "apples").pages == ()
    assert ranked(index_of(["apples"]), "???").pages == ()


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("What is on page 12?", (12,)),
        ("See p. 7", (7,)),
        ("Compare pages 3-5 and 9", (3, 4, 5, 9)),
        ("slide fourteen", (14,)),
        ("Who signed the last page?", (20,)),
        ("the second to last page", (19,)),
        ("the last two pages", (20, 19)),
        ("the 3rd page", (3,)),
        ("the date on the cover", (1,)),
        ("第12页写了什么", (12,)),
        ("Who is on the cover of the report?", (1,)),
        ("How much was spent on cover crops?", ()),
        ("Was steht auf Seite 12?", (12,)),
        ("Seiten 3 bis 5 und 9", (3, 4, 5, 9)),
        ("auf der zweiten Seite", (2,)),
        ("auf der 7. Seite", (7,)),
        ("die vorletzte Seite", (19,)),
        ("¿Qué dice la página doce?", (12,)),
        ("las dos últimas páginas", (20, 19)),
        ("en la primera página", (1,)),
        ("Что на странице 12?", (12,)),
        ("на третьей странице", (3,)),
        ("на 5-й странице", (5,)),
        ("第十二页", (12,)),
        ("第3到5页2019年", (3, 4, 5)),
        ("最后一页", (20,)),
        ("12ページ", (12,)),
        ("the first three pages", (1, 2, 3)),
        ("Read the page once", ()),
        ("page 99", ()),
        ("Find the page I need", ()),
        ("How many pages list 12 items?", ()),
    ],
)
def test_pages_named_in_the_question(question, pages):
    assert ranked(index_of(["Words"] * 20), question).named == pages


def test_a_caption_beats_the_contents_and_mentions():
    index = index_of(
        [
            "Table 3: Costs ...... 4",
            "As Table 3 shows, costs rose.\nTable 3 lists them.",
            "Table 30: Staff\nTable 3.1: Rent\nTABLE II",
            "Table 3: Costs\nFig. 2. A plan",
        ]
    )
    asked = ["Total in Table 3?", "table 2", "Figure 2b", "Is the table a summary?"]
    assert [ranked(index, question).named for question in asked] == [(4,), (3,), (4,), ()]


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("Table 3-2", (2,)),
        ("Table 3.2", (2,)),
        ("Tables 3-1 and 3-2", (1, 2)),
        ("Table 3", (4,)),
        ("Was steht in Tabelle 3?", (4,)),
        ("表3的总额", (4,)),
        ("на рисунке 2", (7,)),
        ("Tables 2-4", (3, 4, 5)),
        ("Table 4-2", ()),
        ("Table S1", (6,)),
        ("Figure A-1", (8,)),
        ("What was Figure 2 about?", (7,)),
        ("What was the figure 2 years ago?", ()),
        ("Is the figure 2 million?", ()),
        ("Is the figure 2,000 or the figure 2%?", ()),
    ],
)
def test_a_label_is_told_from_a_range_and_a_quantity(question, pages):
    tables = [f"Table {label}: Costs" for label in ("3-1", "3–2", "2", "3", "4", "S1")]
    assert ranked(index_of([*tables, "Figure 2. Map", "Figure A.1 Plan"]), question).named == pages


def test_a_printed_number_and_a_place_in_the_file_are_both_considered():
    front = [f"Preface\n{number}" for number in ("i", "ii", "iii")]
    body = ["Text\n1", "Text\n2", "A full-page figure", "Text\n4", "Text\n5"]
    index = index_of([*front, *body])
    assert ranked(index, "What is on page 2?").named == (5, 2)
    assert ranked(index, "page 3").named == (6, 3)
    assert ranked(index, "page ii?").named == (2,)


def test_an_annex_that_counts_from_one_again_does_not_take_the_main_texts_numbers():
    index = index_of([f"Text\n{n}" for n in (1, 2, 3, 4, 1, 2, 3)])
    assert ranked(index, "page 2").named == (2,)


def test_the_second_page_may_be_the_second_that_is_not_blank():
    assert ranked(index_of(["Title", "", "Imprint"]), "the second page").named == (2, 3)
    pages = {1: PageText("Title"), 2: PageText(ocr="", unread="most"), 3: PageText("Imprint")}
    assert ranked(PageIndex(pages, 3), "the second page").named == (2,)


def test_a_footnotes_number_does_not_join_the_value():
    assert ranked(index_of(["A fee of 250⁹", "Room 2509"]), "250").pages == (1,)


def test_declared_labels_count_but_a_repeated_year_does_not():
    assert ranked(index_of(["a", "b", "c"], ["i", "1", "2"]), "page 2").named == (3, 2)
    assert index_of(["Report 2018"] * 6).printed == {}


def test_a_documents_own_headings_can_be_named_but_a_products_versions_are_not():
    texts = ["See Note 7. Note 7 again", "Note 6. Debt", "Note 7. Tax", "iOS 8\niOS 9", "第三章 税"]
    asked = ["What is in note 7?", "Who uses iOS 9?", "第3章", "chapter 3"]
    assert [ranked(index_of(texts), each).named for each in asked] == [(3,), (), (5,), (5,)]


def test_a_clear_winner_has_a_wide_margin_and_its_passage_is_given():
    index = index_of(["The rent is due", "The fee is 5", "The fee is 6"])
    rent, fee = ranked(index, "When is the rent due?"), ranked(index, "What is the fee?")
    assert (rent.margin, rent.scores, rent.passages) == (1, {1: 1}, {1: "The rent is due"})
    assert fee.margin == 0


def test_without_models_no_question_is_remote_since_it_may_only_use_other_words():
    index = index_of(["The rent is due"])
    assert not ranked(index, "What must tenants pay?").is_remote
    assert not ranked(index, "Когда платить аренду?").is_remote
