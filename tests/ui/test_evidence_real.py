"""A long PDF and the default CPU model's real weights, from the question to the highlight."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import REAL_MODEL_MS
from tests.support.files import write_pdf

pytestmark = [pytest.mark.browser, pytest.mark.real]


def test_a_number_on_a_late_page_is_answered_and_highlighted(visit, real_server, tmp_path):
    pages = [f"The council met again and talked about road {n}." for n in range(60)]
    pages[52] = "The lighthouse has 417 steps."
    user = visit(real_server)
    user.ask("How many steps does the lighthouse have?", write_pdf(tmp_path / "town.pdf", pages))
    user.wait_for_answers(1, REAL_MODEL_MS)
    expect(user.answers).to_contain_text("417")
    user.log.get_by_role("button", name="Open page 53 of town.pdf").click()
    expect(user.page.get_by_role("dialog").locator("mark[title='417']")).to_be_in_viewport()
