"""What the card under a model picker says, for miniature models."""

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture
from tests.support.hosting import copy_of
from tests.support.miniatures import miniature

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("tab", ["chat", "transcribe"])
def test_the_card_of_a_model_that_did_not_load_says_so(page_server, visit, tmp_path, tab):
    damaged, sound = copy_of("llava", tmp_path / "damaged"), miniature("llava")
    (damaged / "model.safetensors").write_text("damaged")
    text_picture("Words", (200, 120)).save(picture := tmp_path / "a.png")
    with page_server(model=(str(damaged), str(sound)), device="cpu") as url:
        user = visit(url, tab)
        card = user.page.locator(".model-card:visible").first
        if tab == "chat":
            user.ask("Hello?")
        else:
            user.page.locator("#transcribe-method").get_by_label("model").check()
            user.attach(picture)
            expect(user.files).to_contain_text("a.png")
            user.button("Transcribe").click()
        expect(card).to_contain_text("Did not load")
        user.page.reload()
        user.open_tab("batch")
        expect(user.page.locator("#batch-model")).to_be_visible()
        expect(card).to_contain_text("Did not load")
        user.open_tab(tab)
        user.choose(f"{tab}-model", str(sound))
        expect(card).to_contain_text("Will load on")
        user.page.goto("about:blank")
