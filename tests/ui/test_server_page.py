"""A server's model on the page, beside a local one."""

import pytest
from playwright.sync_api import expect

from tests.support.fake_server import CUT, delta, fake_server
from tests.support.miniatures import miniature

pytestmark = pytest.mark.browser


def test_a_servers_model_is_compared_with_a_local_one(page_server, visit, tmp_path):
    catalog, models = tmp_path / "models.toml", ("theirs", str(miniature("idefics3")))
    with fake_server() as server:
        address = f"http://ann:hunter2@{server.host}"
        catalog.write_text(f'[models.theirs]\nsource = "big"\nserver = "{address}"')
        with page_server(
            catalog=catalog, model=models, device="cpu", max_tokens=4, tabs="compare"
        ) as url:
            person = visit(url, "compare")
            person.ask("Hello?")
            person.wait_for_answers(2)
            expect(person.answers.first).to_have_text("An answer.")
            expect(person.facts.last).to_contain_text("4 tokens")
            card = person.page.locator(".model-card:visible").first
            expect(card).to_contain_text(f"Runs on the server at {server.host}")
            expect(card).to_contain_text("no log-probabilities")
            assert "hunter2" not in person.page.content()

            server.replies = [[delta("Half an answer"), CUT]]
            person.ask("And then?")
            expect(person.log).to_contain_text("The answer is incomplete")
            expect(person.log).to_contain_text("Half an answer")
