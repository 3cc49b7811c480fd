"""What stands under an answer, without a browser."""

import json
import re
from dataclasses import replace
from html import unescape

import pytest

from tests.support.files import write_pdf
from vlm_demo.core.events import Done, Timings, Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.matches import find_matches
from vlm_demo.prompt.sources import SentPassage
from vlm_demo.tasks.conversation import SentFile, Turn
from vlm_demo.tasks.reply import Reply, Seen
from vlm_demo.ui.evidence import Sources
from vlm_demo.ui.tabs.chat import ChatTab
from vlm_demo.ui.tabs.compare import CompareTab
from vlm_demo.ui.tabs.reason import ReasonTab
from vlm_demo.ui.widgets.markdown import render_markdown

PAGES = ["The committee talked about roads.", "The Skerry lighthouse cost 48,500 euros."]
QUESTION = "What did the lighthouse cost?"


@pytest.fixture(autouse=True)
def _second_opinion(monkeypatch):
    def read(*arguments):
        return [replace(match, opinion="Skerry <48,500>") for match in find_matches(*arguments)]

    monkeypatch.setattr("vlm_demo.tasks.checking.find_matches", read)


def drawn(server):
    log = server.tab.draw(server.session)
    return log if isinstance(log, str) else "".join(message["content"] for message in log)


def supports(server):
    """Without the addresses and ids, which are each visit's own."""
    found = re.findall(r'<div class="support">.*?</figure>', drawn(server))
    return [re.sub(r'(src|data-view)="[^"]*"', "", each) for each in found]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [(ChatTab, 1), (CompareTab, 2), (ReasonTab, 2)])
def test_the_page_and_downloads_have_the_same_evidence_after_a_restart(
    start, backends, tmp_path, kind, count
):
    for name in ("first", "second"):
        backends[name].script = lambda _: "48,500 euros"
    server = start(kind)
    list(server.ask(QUESTION, write_pdf(tmp_path / "r.pdf", PAGES)))
    shown, texts = supports(server), [server.download(suffix) for suffix in ("md", "json")]
    assert len(shown) == count and "and not the model: “Skerry &lt;48,500&gt;”" in shown[0]
    assert all('class="crop"' in each and "r.pdf, page 2" in each for each in shown)

    server = start(kind)
    server.open()
    assert supports(server) == shown
    assert [server.download(suffix) for suffix in ("md", "json")] == texts
    verdict = server.replies()[0].verdict
    copied = unescape(re.search(r'"copy" data-id="" data-value="([^"]*)"', drawn(server))[1])
    assert copied == "48,500 euros"
    page = server.download("html")
    assert page.count('alt="Evidence in r.pdf, page 2"') == count
    for text in (unescape(page), texts[0].replace("\\", ""), texts[1]):
        assert all(part in text for part in (PAGES[1], "Skerry <48,500>", verdict.reasons[0]))


@pytest.mark.slow
def test_a_locked_pdfs_text_is_not_saved_and_its_crop_waits_for_the_password(
    start, backends, tmp_path
):
    backends["first"].script = lambda _: "48,500"
    server, path = start(), write_pdf(tmp_path / "r.pdf", PAGES, password="key")
    server.session.tray.sync([str(path)])
    server.on_file("unlock", *server.session.tray.waiting, "key")
    list(server.ask(QUESTION, path))
    shown = [re.sub('<p class="opinion">.*?</p>', "", each) for each in supports(server)]
    assert "Skerry" in server.download("md") and "Skerry" not in json.dumps(server.stored())

    server = start()
    server.open()
    assert 'class="crop"' not in drawn(server) and server.session.evidence.awaits_file
    assert "The evidence is not shown: r.pdf is locked" in server.download("html")
    server.on_file("unlock", *server.session.tray.sent, "key")
    assert supports(server) == shown


def sources_of(text, **read):
    """Of an answer from these pages of PDFs that have 400 each."""
    files = [Attachment(name, f"{name}&1.pdf", "pdf", 400) for name in read]
    parts = [
        SentPassage(f.digest, f.name, n, "", (0, 0, 1, 1)) for f in files for n in read[f.digest]
    ]
    seen, done = Seen("", (), None, tuple(parts)), Done("stop", Usage(1, 1), Timings())
    turn = Turn("Summarise.", (), tuple(SentFile(file, 0) for file in files))
    return Sources(None, turn, Reply("model", streamed=text, done=done), seen)


def links(html):
    found = re.findall(r'data-view="\w+\.(\d)" data-page="(\d+)"[^>]*>([^<]*)', html)
    return [(int(file), int(page), label) for file, page, label in found]


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        ("Roads (p. 12).", "a", [(0, 12, "p. 12")]),
        ("- **Roads** (pp. 3–5, 9)", "a", [(0, 3, "pp. 3–5"), (0, 9, "9")]),
        ("(b&1.pdf, p. 7; a&1.pdf, pp. 2-4)", "ab", [(1, 7, "p. 7"), (0, 2, "pp. 2-4")]),
        ("(p. 7)", "ab", []),
        ("(p. 401), (p. 0), (Smith, p. 4), (p. 5 of the law)", "a", []),
        ('[link](http://127.0.0.1/ "(p. 3)")', "a", []),
    ],
)
def test_a_citation_opens_its_page_and_reads_as_written(text, files, expected):
    plain = render_markdown(text)
    html = sources_of(text, **dict.fromkeys(files, (1,))).marked(plain)
    assert links(html) == expected
    assert re.sub("</?(button|span)[^>]*>", "", html) == plain


def test_hundreds_of_pages_are_listed_in_a_line():
    sources = sources_of("All.", a=[*range(1, 200), *range(201, 401)], b=range(1, 401, 2))
    html = sources.html()
    assert links(html)[:3] == [(0, 1, "1–199"), (0, 201, "201–400"), (1, 1, "1")]
    assert len(links(html)) == 14 and "and 188 more" in html
    assert sources.annotations().remarks[0] == "Pages used from a&1.pdf: 1–199, 201–400"
