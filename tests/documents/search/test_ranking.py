import pytest

from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.ranking import PageIndex
from vlm_demo.documents.search.wording import may_follow_up, subject, wants_overview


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
    ],
)
def test_a_page_is_found_however_its_words_are_written(text, question):
    others = ["员工人数和办公地点", "従業員の数", "Nothing else"]
    assert index_of([*others, text]).rank(question).pages[0] == 4


def test_a_document_or_a_question_with_no_words_matches_nothing():
    assert index_of(["", "..."]).rank("apples").pages == ()
    assert index_of(["apples"]).rank("???").pages == ()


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
        ("Who is named on the cover letter?", ()),
        ("page 99", ()),
        ("Find the page I need", ()),
        ("How many pages list 12 items?", ()),
    ],
)
def test_pages_named_in_the_question(question, pages):
    assert index_of(["Words"] * 20).rank(question).named == pages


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
    assert [index.rank(question).named for question in asked] == [(4,), (3,), (4,), ()]


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("Table 3-2", (2,)),
        ("Table 3.2", (2,)),
        ("Tables 3-1 and 3-2", (1, 2)),
        ("Table 3", (4,)),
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
    assert index_of([*tables, "Figure 2. Map", "Figure A.1 Plan"]).rank(question).named == pages


def test_a_printed_number_and_a_place_in_the_file_are_both_considered():
    front = [f"Preface\n{number}" for number in ("i", "ii", "iii")]
    body = ["Text\n1", "Text\n2", "A full-page figure", "Text\n4", "Text\n5"]
    index = index_of([*front, *body])
    assert index.rank("What is on page 2?").named == (5, 2)
    assert index.rank("page 3").named == (6, 3)
    assert index.rank("page ii?").named == (2,)


def test_an_annex_that_counts_from_one_again_does_not_take_the_main_texts_numbers():
    assert index_of([f"Text\n{n}" for n in (1, 2, 3, 4, 1, 2, 3)]).rank("page 2").named == (2,)


def test_the_second_page_may_be_the_second_that_is_not_blank():
    assert index_of(["Title", "", "Imprint"]).rank("the second page").named == (2, 3)
    pages = {1: PageText("Title"), 2: PageText(ocr="", unread="most"), 3: PageText("Imprint")}
    assert PageIndex(pages, 3).rank("the second page").named == (2,)


def test_a_footnotes_number_does_not_join_the_value():
    assert index_of(["A fee of 250⁹", "Room 2509"]).rank("250").pages == (1,)


def test_declared_labels_count_but_a_repeated_year_does_not():
    assert index_of(["a", "b", "c"], ["i", "1", "2"]).rank("page 2").named == (3, 2)
    assert index_of(["Report 2018"] * 6).printed == {}


def test_the_reranker_lifts_a_page_but_not_for_a_script_that_it_cannot_read():
    class Prefers:
        def scores(self, question, passages):
            return [passage.count("answer") - passage.count("rent") for passage in passages]

    index = index_of(["rent rent rent 租金租金", "rent rent so on", "rent and an answer 租金"])
    assert index.rank("rent").pages.index(3) == 2
    assert index.rank("rent", Prefers()).pages.index(3) < 2
    assert index.rank("租金", reranker=object()).pages == (1, 3)


def test_instructions_about_the_answer_are_not_searched_for():
    assert subject("How many steps? Write the answer in integer format.") == "How many steps?"
    assert subject("Answer this: who won?") == "Answer this: who won?"


@pytest.mark.parametrize(
    ("question", "overview"),
    [
        ("Summarise this", True),
        ("Please summarize the report in 3 bullet points.", True),
        ("What is this document about?", True),
        ("What are the key findings?", True),
        ("请总结一下这份文档", True),
        ("この資料を要約してください", True),
        ("Summarise this contract", True),
        ("Summarise this annual report", True),
        ("Summarise the annual report", True),
        ("Summarise these meeting minutes", True),
        ("Give a detailed summary", True),
        ("Summarize this for a child", True),
        ("Can you give me a summary of this document in French?", True),
        ("Summarise this in 100 words or less for non-technical readers", True),
        ("Summarise this invoice like I'm five", True),
        ("Give me a 200-word summary of the lease agreement", True),
        ("What is this contract about?", True),
        ("What are the main conclusions?", True),
        ("Summarise the section on pensions", False),
        ("Summarise this section", False),
        ("Summarise in French the pension plan", False),
        ("Summarise what this report says about pensions", False),
        ("Summarise the risks in this annual report for a child", False),
        ("Summarise this year's sales", False),
        ("Summarise the first page of this report", False),
        ("Summarise the conclusion in the last paragraph", False),
        ("What are the key findings for Germany?", False),
        ("What is this fee?", False),
        ("Describe this chart", False),
        ("Summarise the pension plan", False),
        ("Summarise page 3", False),
        ("What is the report?", False),
    ],
)
def test_which_questions_are_about_the_whole_document(question, overview):
    assert wants_overview(question) is overview


@pytest.mark.parametrize(
    ("question", "follows"),
    [
        ("and in 2019?", True),
        ("Why?", True),
        ("Is that in euros?", True),
        ("那2019年呢？", True),
        ("Who is the auditor?", False),
    ],
)
def test_which_questions_lean_on_the_one_before(question, follows):
    assert may_follow_up(question) is follows
