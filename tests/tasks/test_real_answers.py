"""Passages, the check and the second opinion, on real weights."""

import pytest

import vlm_demo
from tests.support.reports import write_report
from vlm_demo.core.settings import Settings


@pytest.mark.real
def test_a_small_model_reads_the_right_cell_and_the_reader_agrees(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_READER", Settings.model_fields["reader"].default)
    report = write_report(tmp_path / "report.pdf")
    with vlm_demo.Chat("smolvlm-500m", max_tokens=30) as chat:
        answer = chat.ask("What were total current assets in 2023?", report)
        assert "8,802" in answer.text
        assert [page.page for page in answer.pages] == [5]
        chat.clear()
        answer = chat.ask("Who founded the company?", report)
        assert "Marthe Quill" in answer.text
        assert (answer.confidence, answer.second_opinion) == ("high", "Marthe Quill")
