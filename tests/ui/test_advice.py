import pytest

from vlm_demo.ui.advice import for_visitor

WHERE = " Whoever runs this server will find what to do in its terminal or log."


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            "a/b is gated: accept its terms at https://x.co/a, then `hf auth login`.",
            "a/b is gated.",
        ),
        ("a/b is not on the Hub (if it is private, set HF_TOKEN).", "a/b is not on the Hub."),
        ("OCR cannot run (no libGL); run `pip install ocr>=3.1`.", "OCR cannot run (no libGL)."),
        ("It is unread; run `apt-get install tesseract-ocr`.", "It is unread."),
        ("It overflowed (in float16; use --dtype float32).", "It overflowed."),
        ("It was silent for 9 s; VLM_DEMO_SERVER_TIMEOUT allows longer.", "It was silent for 9 s."),
        ("--quantize int4 needs a GPU; use --quantize int8.", "--quantize int4 needs a GPU."),
        ("a (1) --old b.pdf is unread; set HF_HOME.", "a (1) --old b.pdf is unread."),
    ],
)
def test_the_operators_advice_goes_to_the_log_once(message, cause, caplog):
    assert [for_visitor(message) for _ in range(2)] == [cause + WHERE] * 2
    assert for_visitor(cause + WHERE) == cause + WHERE
    assert caplog.messages == [message]


@pytest.mark.parametrize(
    "name",
    [
        "scan --final.png",
        "scan (2) --final copy.png",
        "HF_REPORT 2024.pdf",
        "my `best` shot.png",
        "how to `git pull`.pdf",
        "models--a--b",
    ],
)
def test_a_visitors_own_file_name_stays_whole(name, caplog):
    for message in (f"{name} is damaged; add it again.", f"Row 2: {name} is missing."):
        assert for_visitor(message) == message
    assert not caplog.messages


def test_a_librarys_backticks_are_not_shown():
    assert for_visitor("It failed (`size` is odd).") == "It failed (“size” is odd)."
