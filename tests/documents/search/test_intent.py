import pytest

from vlm_demo.documents.search.intent import is_specific, new_subject
from vlm_demo.documents.search.matcher import Matcher

QUESTIONS = {
    "summary": ["Summarise this report", "Bitte fasse den Vertrag zusammen", "请总结一下这份文档"],
    "topic": ["Summarise the section on revenue", "Summarise page 3", "Resume la página 3"],
    "list": ["List every invoice number", "Liste alle Städte auf, die erwähnt werden"],
    "lookup": ["How many stores are there?", "List every name on page 3", "Кто аудитор?"],
    "follow-up": ["and in 2018?", "Why not?", "那2018年呢？", "Und in Frankreich?"],
}


@pytest.mark.parametrize("intent", QUESTIONS)
def test_what_a_question_wants_is_told_without_a_model(intent):
    assert {Matcher().intent(question) for question in QUESTIONS[intent]} == {intent}


def test_small_talk_and_years_are_no_new_subject():
    asked = ["Thanks! And in 2018?", "Warum?", "And the auditor?"]
    assert list(map(new_subject, asked)) == ["", "", "auditor"]


def test_a_question_that_fits_any_document_is_not_specific():
    assert not is_specific("Who wrote this report?")
    assert is_specific("What is the boiling point of mercury?")
