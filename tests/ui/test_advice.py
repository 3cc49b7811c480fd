import pytest

from vlm_demo.ui.advice import note_for_visitor, problem_for_visitor

ASK = " Ask whoever runs this server: its log has the details."


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            "a/b is gated: accept its terms at https://x.co/a, then `hf auth login`.",
            "a/b is gated.",
        ),
        ("a/b is not on the Hub (if it is private, set HF_TOKEN).", "a/b is not on the Hub."),
        ("OCR cannot run (no libGL); run `pip install rapidocr`.", "OCR cannot run (no libGL)."),
        ("It overflowed (in float16; use --dtype float32).", "It overflowed."),
        ("It was silent for 9 s; VLM_DEMO_SERVER_TIMEOUT allows longer.", "It was silent for 9 s."),
        ("--quantize int4 needs a CUDA GPU; leave it out.", "That did not work."),
    ],
)
def test_the_operators_advice_goes_to_the_log_once(message, cause, caplog):
    assert [problem_for_visitor(message) for _ in range(2)] == [cause + ASK] * 2
    assert caplog.messages == [message]


@pytest.mark.parametrize(
    "message",
    [
        "scan --final.png is damaged; add it again.",
        "HF_REPORT.pdf has no page 9; it has 3.",
        "models--a--b ran out of memory; pick fewer pages.",
    ],
)
def test_advice_that_a_visitor_can_follow_stays(message, caplog):
    assert problem_for_visitor(message) == note_for_visitor(message) == message
    assert not caplog.messages


def test_a_note_keeps_only_its_fact_and_no_backtick_is_shown():
    assert note_for_visitor("It is rounded; --dtype float32 keeps it.") == "It is rounded."
    assert note_for_visitor("It is left out unless named by --adapter.") == ""
    assert problem_for_visitor("It failed (`size` is odd).") == "It failed (“size” is odd)."
