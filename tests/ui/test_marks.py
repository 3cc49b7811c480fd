"""Answers marked right or corrected, through the tabs' own handlers."""

import json

import pytest

from tests.support.files import write_pdf
from vlm_demo.ui.tabs.compare import CompareTab

pytestmark = pytest.mark.slow
RIGHT = 'aria-pressed="true">Right'


def rows(server):
    """Of the dataset, as a run would read them."""
    _, stored = server.session.marks._read()
    labels = server.session.marks.labels()
    return [
        (row["files"], row["pages"], row["history"], row["question"], labels[key])
        for key, row in stored.items()
    ]


def test_marks_make_rows_that_can_be_changed_and_outlast_a_restart(start, backends, tmp_path):
    server, path = start(), write_pdf(tmp_path / "r.pdf", "abc")
    server.session.tray.sync([str(path)])
    server.on_file("pick", *server.session.tray.waiting, "2-3")
    list(server.ask("Total?", path))
    list(server.ask("And last year?"))
    stored = server.stored()
    list(server.click("label", "0.0", " <b>42</b> "))
    list(server.click("right", "1.0"))
    first = (["r.pdf"], ["2–3"], [], "Total?", "<b>42</b>")
    second = (["r.pdf"], ["2–3"], [["Total?", "<b>42</b>"]], "And last year?", "An answer.")
    assert rows(server) == [first, second] and server.stored() == stored

    server = start()
    _, corrected, _, right = (message["content"] for message in server.open()[server.tab.log])
    assert "<q>&lt;b&gt;42&lt;/b&gt;</q>" in corrected and RIGHT not in corrected and RIGHT in right
    turns = json.loads(server.download("json"))["turns"]
    assert [turn["label"] for turn in turns] == ["<b>42</b>", "An answer."]
    list(server.click("right", "1.0"))  # on a page that is out of date
    assert rows(server) == [first, second]
    list(server.click("right", "1.0", "undo"))
    assert rows(server) == [first]
    *_, refused = server.click("label", "0.0", "x" * 100_001)
    assert "over the limit" in refused[server.tab.composer.notice]
    list(server.click("label", "0.0", ""))
    assert rows(server) == []


def test_the_two_sides_share_a_label_and_another_file_has_its_own(start, backends, tmp_path):
    backends["second"].script = lambda _: "47"
    server = start(CompareTab)
    list(server.ask("Total?", write_pdf(tmp_path / "r.pdf", "a")))
    list(server.click("right", "0.0"))
    list(server.click("right", "0.1"))
    assert rows(server) == [(["r.pdf"], [None], [], "Total?", "47")]
    first, second = server.tab.draw(server.session).split('<section class="pane half">')[1:]
    assert "<q>47</q>" in first and RIGHT in second

    server.session.clear()
    list(server.ask("Total?", write_pdf(tmp_path / "r.pdf", "b")))
    assert "In your dataset" not in server.tab.draw(server.session)
