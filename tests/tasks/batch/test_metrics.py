import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.tasks.batch.chance import Mean, sign_test
from vlm_demo.tasks.batch.metrics import score
from vlm_demo.tasks.batch.scores import Scores


@pytest.mark.parametrize(
    ("answer", "label", "exact", "relaxed"),
    [
        ("Yes.", "Yes", 1, 1),
        (" asia\n", "Asia", 1, 1),
        ("30.0.", "30", 0, 1),
        ("2008", "2010", 0, 1),
        ("95", "100", 0, 1),  # the tolerance is relative to the label
        ("100", "95", 0, 0),
        ("-95", "-100", 0, 1),
        ("50%", "0.5", 0, 1),
        ("50%", "50", 0, 0),
        ("0.01", "0", 0, 0),
        ("Infinity", "infinity", 1, 1),
        (".5", "5", 0, 0),
        ("", "7", 0, 0),
    ],
)
def test_exact_and_relaxed(answer, label, exact, relaxed):
    assert (score("exact", answer, [label]), score("relaxed", answer, [label])) == (exact, relaxed)


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("1250", "1,250"),
        ("25%", "25"),
        ("25%", "0.25"),
        ("0.25", "25%"),
        ("$18.75", "18.75"),
        ("12,5", "12.5"),
        ("The total is 1.250.", "1250"),
        ("1,250", "1.25"),
        ("(7)", "-7"),
        ("a decrease of 15", "-15"),
        ("Fr. 12.50", "12.5"),
        ("42", "42 kg"),
        ("It is June.", "june"),
        ("two", "2"),
        ("0.00001", "1e-05"),
        ("25 percent", "0.25"),
        ("1,5 Mio", "15 lakh"),
        ("It is dated March 5th, 2021.", "2021-03-05"),
        ("05.03.2021", "5 Mar 2021"),
        ("?", "?"),
    ],
)
def test_by_default_the_label_written_another_way_is_right(answer, label):
    assert score(Scores().metric, answer, [label]) == 1


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("2008", "2010"),
        ("18.76", "18.75"),
        ("-7", "7"),
        ("(7)", "7"),
        ("1.25", "1,250"),
        ("0.25%", "25%"),
        ("€5", "$5"),
        ("12", "0012"),
        ("12", "12 June"),
        ("12", "12 Main Street"),
        ("12 or 13", "12"),
        ("12 million", "12"),
        ("10:30", "10"),
        ("5", "5 trillion"),
        ("5 crore", "5"),
        ("1 1/2", "1"),
        ("May 3, 2021", "2021-03-05"),
        ("version 3.1", "3.10"),
        ("It fell by 15", "+15"),
        ("not June", "June"),
        ("", "0"),
    ],
)
def test_by_default_a_near_miss_is_wrong(answer, label):
    assert score(Scores().metric, answer, [label]) == 0


@pytest.mark.parametrize(
    ("question", "is_same"),
    [
        ("Which Python version is needed?", False),
        ("What is the section on refunds?", False),
        ("What is the price?", True),
        ("What is the fee in section 4?", True),
        ("What does the table give for tea?", True),
    ],
)
def test_a_final_zero_counts_only_in_numbering(question, is_same):
    assert score("match", "3.1", ["3.10"], question) == is_same
    assert score("match", "It is 3.10.", ["3.10"], question) == 1


@given(st.decimals(-(10**7), 10**7, places=2), st.decimals("0.01", 100, places=2))
def test_spellings_that_agree_score_alike(value, error):
    swiss, german = (f"{value:,}".translate(str.maketrans(",.", marks)) for marks in ("'.", ".,"))
    for answer in (f"{value}", f"${value:,}", f"CHF {swiss}", f"It is {german} €."):
        assert [score("match", answer, [f"{value + off:,}"]) for off in (0, error)] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        ("It was $8,802.00 million.", "8802", 1),
        ("about 12.50 percent", "12.5%", 1),
        ("The BERLIN school, in 1912", "Berlin School.", 1),
        ("总额是42元", "42", 1),
        ("0.15", "0.1", 0),
        ("10.1", "1", 0),
        ("1,250", "250", 0),
        ("100", "1", 0),
        ("Berliner", "Berlin", 0),
        ("7" + " and" * 59, "7", 1),
        ("7" + " and" * 60, "7", 0),
    ],
)
def test_a_short_answer_may_hold_its_label_as_whole_words(answer, label, expected):
    assert score("contains", answer, [label]) == expected


def test_anls_takes_the_best_label_and_gives_nothing_from_half_the_edits():
    assert score("anls", "Helo", ["goodbye", "hello"]) == pytest.approx(0.8)
    assert score("anls", "abxy", ["abcd"]) == 0


# Computed with NLTK, jieba and rouge-chinese.
@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        ("The cat sat on the mat.", "A cat sat on the red mat.", [0.7625, 0.8, 0.6154, 0.8]),
        ("Yes", "Yes", [0.8409, 1.0, 0.0, 1.0]),
        ("a well-known 12.5% rise", "the well known 12.5% fall", [0.6066, 0.5455, 0.2222, 0.5455]),
        ("他们在球场上庆祝。", "他们正在足球场上踢球。", [0.1944, 0.3636, 0.0, 0.3636]),
        ("", "Yes", [0, 0, 0, 0]),
        ("xyz", "abc", [0, 0.0, 0.0, 0.0]),
    ],
)
def test_bleu_and_rouge_are_those_of_llamafactory(answer, label, expected):
    found = [score(name, answer, [label]) for name in ("bleu-4", "rouge-1", "rouge-2", "rouge-l")]
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_interval_and_the_sign_test_have_their_textbook_values():
    assert Mean(65, 100, 100).interval == [55.25, 73.64]
    assert Mean(0, 10, 10).interval == [0, 27.75]
    assert [sign_test(*split) for split in ((1, 9), (4, 4), (0, 0))] == pytest.approx(
        [22 / 1024, 1, 1]
    )


def test_reasoning_is_compared_on_the_rows_that_have_both_answers_and_a_label():
    scores = Scores()
    for direct, final, label in ("111", "111", "221", "211", "311", "121", ["1", "1", ""]):
        row = {"direct_answer": direct, "predict": final, "summary": final, "label": label}
        scores.add({**row, "agree": direct == final, "direct_s": 1, "extra_s": 3})
    scores.add({"predict": "", "label": "1", "error": "No picture."})
    report = scores.report()
    found = report["reasoning"]
    assert (report["rows"], report["scored"], report["failed"]) == (8, 6, 1)
    assert (found["direct"]["score"], found["summary"]["score"]) == (50, 66.67)
    assert (found["fixed"], found["broken"], found["extra_s"]) == (2, 1, 3)
    assert found["agree"] == {"rows": 3, "direct": 66.67, "summary": 66.67}
    assert found["differ"] == {"rows": 3, "direct": 33.33, "summary": 66.67}
