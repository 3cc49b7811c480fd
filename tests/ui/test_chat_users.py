"""Stop, closed tabs and several users, on a miniature model's real thread and queue."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.miniatures import miniature
from vlm_demo.backends.local.jobs import EventStreamer

pytestmark = pytest.mark.browser


@pytest.fixture
def engine():
    return "reference"  # which answers one user at a time


@pytest.fixture
def url(page_server, engine):
    with page_server(model=(str(miniature("qwen2_vl")),), max_tokens=2000, engine=engine) as url:
        yield url


@pytest.fixture
def streamers(monkeypatch):
    """Every request that has produced a token, slowed so that a person could interrupt it."""
    seen, send = [], EventStreamer.send_token

    def slowly(streamer, token):
        if streamer not in seen:
            seen.append(streamer)
        time.sleep(0.2)
        send(streamer, token)

    monkeypatch.setattr(EventStreamer, "send_token", slowly)
    return seen


def grows(user, streamer):
    count = len(streamer.token_ids)
    user.page.wait_for_timeout(1500)
    return len(streamer.token_ids) > count + 1


def test_stop_ends_one_users_work_and_nobody_elses(visit, url, streamers):
    first, second, third = visit(url), visit(url), visit(url)
    first.ask("Question of the first")
    expect(first.answers).to_be_visible()
    second.ask("Question of the second")
    expect(second.log).to_contain_text("in the queue")
    third.ask("Question of the third")
    expect(third.log).to_contain_text("in the queue")

    third.button("Stop").click()
    expect(third.facts).to_contain_text("stopped")
    assert grows(first, streamers[0])

    first.button("Stop").click()
    expect(first.facts).to_contain_text("stopped")
    expect(first.answers).to_be_visible()
    expect(second.answers).to_be_visible()
    assert not grows(first, streamers[0])
    assert grows(second, streamers[1])
    expect(second.log).not_to_contain_text("of the first")

    second.button("Stop").click()
    first.ask("Again")
    expect(first.answers).to_have_count(2)
    first.button("Stop").click()
    first.wait_for_answers(2)
    assert len(streamers) == 3


def test_a_closed_tab_frees_the_model_for_the_next_user(visit, url, streamers):
    leaving, waiting = visit(url), visit(url)
    leaving.ask("Question of the first")
    expect(leaving.answers).to_be_visible()
    waiting.ask("Question of the second")
    expect(waiting.log).to_contain_text("in the queue")
    leaving.page.close()
    expect(waiting.answers).to_be_visible()
    assert len(streamers[0].token_ids) < 100


@pytest.mark.parametrize("engine", ["fast"])
def test_on_the_fast_engine_two_users_stream_at_once_and_one_can_stop(visit, url, streamers):
    first, second = visit(url), visit(url)
    first.ask("Question of the first")
    expect(first.answers).to_be_visible()
    second.ask("Question of the second")
    expect(second.answers).to_be_visible()
    assert grows(first, streamers[0])
    first.button("Stop").click()
    expect(first.facts).to_contain_text("stopped")
    first.page.wait_for_timeout(1000)  # the token under way
    assert not grows(first, streamers[0])
    assert grows(second, streamers[1])
