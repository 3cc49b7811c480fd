"""Stop, closed tabs and several users, on a miniature model's real thread and queue."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.miniatures import miniature
from vlm_demo.backends.local.jobs import EventStreamer

pytestmark = pytest.mark.browser


def on_engine(page_server, engine):
    model = (str(miniature("qwen2_vl")),)
    return page_server(model=model, max_tokens=2000, engine=engine, tabs="chat")


@pytest.fixture
def streamers(monkeypatch):
    """Every request that has produced a token, slowed so that a person could interrupt it."""
    seen, send = [], EventStreamer.send_token

    def slowly(streamer, token):
        if streamer not in seen:
            seen.append(streamer)
        time.sleep(0.1)
        send(streamer, token)

    monkeypatch.setattr(EventStreamer, "send_token", slowly)
    return seen


def goes_on_alone(user, running, stopped):
    """Several tokens, in which the other gets at most the one that was under way."""
    ahead, behind = len(running.token_ids), len(stopped.token_ids)
    user.wait_until(lambda: len(running.token_ids) > ahead + 4)
    return len(stopped.token_ids) <= behind + 1


def test_stop_or_a_closed_tab_ends_one_users_work_and_nobody_elses(visit, page_server, streamers):
    with on_engine(page_server, "reference") as url:  # which answers one user at a time
        first, second = visit(url), visit(url)
        first.ask("Question of the first")
        expect(first.answers).to_be_visible()
        second.ask("Withdrawn")
        expect(second.log).to_contain_text("in the queue")
        second.button("Stop").click()
        expect(second.facts).to_contain_text("stopped")
        count = len(streamers[0].token_ids)
        first.wait_until(lambda: len(streamers[0].token_ids) > count + 2)

        second.wait_for_answers(1)
        second.ask("Question of the second")
        expect(second.log).to_contain_text("in the queue")
        first.button("Stop").click()
        expect(first.facts).to_contain_text("stopped")
        expect(first.answers).to_be_visible()
        expect(second.answers).to_be_visible()
        assert goes_on_alone(second, streamers[1], streamers[0])
        expect(second.log).not_to_contain_text("of the first")

        first.ask("Again")
        expect(first.log).to_contain_text("in the queue")
        second.page.close()
        expect(first.answers).to_have_count(2)
        assert len(streamers) == 3


def test_on_the_fast_engine_two_users_stream_at_once_and_one_can_stop(
    visit, page_server, streamers
):
    with on_engine(page_server, "fast") as url:
        first, second = visit(url), visit(url)
        first.ask("Question of the first")
        expect(first.answers).to_be_visible()
        second.ask("Question of the second")
        expect(second.answers).to_be_visible()
        count = len(streamers[0].token_ids)
        first.wait_until(lambda: len(streamers[0].token_ids) > count + 2)
        first.button("Stop").click()
        expect(first.facts).to_contain_text("stopped")
        assert goes_on_alone(second, streamers[1], streamers[0])
