"""Whatever a person does on Chat, Reason or Compare, no answer is lost and every view agrees."""

import html
import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest

from tests.support.files import write_pdf
from tests.support.scripted import ScriptedBackend, prompt_of
from tests.support.tabs import ADA, run_until
from vlm_demo.core.errors import ModelError
from vlm_demo.ui.tabs.chat import ChatTab
from vlm_demo.ui.tabs.compare import CompareTab
from vlm_demo.ui.tabs.reason import ReasonTab

pytestmark = pytest.mark.slow
ANSWER = re.compile(r"Answer\d+")  # each is written only once
ACTIONS = ["ask", "edit", "edit", "retry", "retry", "step", "step", "pick", "remove", "restart"]
ENDINGS = ["finish", "finish", "finish", "fail", "fail late", "stop", "stop late"]


def markup(log):
    """Without the prompt, which repeats earlier answers, is not saved and is no view of them."""
    text = log if isinstance(log, str) else "".join(message["content"] for message in log)
    return re.sub(r'<details class="seen">.*?</details>', "", text, flags=re.S)


def buttons(page, action):
    found = re.findall(rf'data-action="{action}" data-id="(.*?)" data-value="(.*?)"(.*?)>', page)
    return [(to, html.unescape(value)) for to, value, rest in found if " disabled" not in rest]


def in_words(page):
    return re.sub(r"<[^>]*>", " ", page).split()


class Person:
    def __init__(self, start, backends, kind, seed, folder):
        self.start, self.backends, self.kind, self.folder = start, backends, kind, folder
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.endings = itertools.cycle(self.random.sample(ENDINGS, len(ENDINGS)))
        self.server = start(kind)
        self.page = ""
        self.shown = set()  # every answer that was ever left on the page
        self.ended = {}  # the stored turns of each entry

    def see(self, updates):
        for update in updates:
            if self.server.tab.log in update:
                self.page = markup(update[self.server.tab.log])

    def run(self, steps, ending=None):
        ending = ending or next(self.endings)

        def script(request):
            answer = f"Answer{next(self.numbers)}"
            if "step by step" in prompt_of(request):
                answer = "1. Look: I look.\n2. Read: I read.\nFinal answer: this"
            failure = ModelError("It ran out of memory.")
            return {
                "finish": [answer],
                "fail": [failure],
                "fail late": [answer, failure],
            }.get(ending, [f"{answer} endless" + " endless" * 500])

        delay_s = {"stop": 60, "stop late": 0.02}.get(ending, 0)
        self.backends.update({m: ScriptedBackend(script, delay_s) for m in ("first", "second")})
        if ending.startswith("stop"):
            run_until(steps, "Reading" if ending == "stop" else "Writing")
            self.server.tab.sessions.stop(ADA)
        self.see(steps)
        if ending == "finish" and self.kind is ChatTab:
            prompt = prompt_of(self.backends["first"].requests[-1])
            assert ANSWER.findall(prompt) == ANSWER.findall(" ".join(in_words(self.page)))[:-1]

    def ask(self, ending=None):
        number = next(self.numbers)
        pdf = write_pdf(self.folder / f"file{number}.pdf", [f"{w} of {number}" for w in "ab"])
        files = [pdf] * (ending is not None or self.random.random() < 0.4)
        self.run(self.server.ask(f"Question{number}", *files), ending)

    def edit(self):
        if edits := buttons(re.sub('<div class="marking".*?</div>', "", self.page), "edit"):
            target, _ = self.random.choice(edits)
            self.run(self.server.click("edit", target, f"Edited{next(self.numbers)}"))

    def retry(self):
        action = "summarise" if self.kind is ReasonTab else "retry"
        if "step-title" in self.page or self.kind is not ReasonTab:
            self.run(self.server.click(action, *buttons(self.page, action)[0]))

    def step(self):
        if steps := buttons(self.page, "version"):
            self.see(self.server.click("version", *self.random.choice(steps)))

    def pick(self, action="pick"):
        if cards := self.server.session.tray.sent:
            self.server.on_file(action, self.random.choice(cards), self.random.choice("12"))

    def remove(self):
        self.pick("remove")

    def restart(self):
        before, entry = in_words(self.page), self.server.session.entry.id
        self.server = self.start(self.kind)
        self.see([self.server.tab.open(ADA, entry)])
        assert in_words(self.page) == before

    def check(self):
        server, words = self.server, in_words(self.page)
        assert in_words(markup(server.tab.draw(server.session))) == words

        answers = ANSWER.findall(" ".join(words))
        on_view = self.page.partition('<section class="pane earlier">')[0]
        copied = [value for _, value in buttons(on_view, "copy")]
        assert ANSWER.findall(" ".join(copied)) == ANSWER.findall(" ".join(in_words(on_view)))
        data = json.loads(server.download("json"))
        turns = [data] if self.kind is ReasonTab else data["turns"]
        turns = turns[::-1] if self.kind is CompareTab else turns
        fields = ("direct", "summary") if self.kind is ReasonTab else ("answer",)
        texts = [side[f] for turn in turns for side in turn.get("sides", [turn]) for f in fields]
        own_words = [re.split(r"\n\n(?:High|Low) confidence\.", value)[0] for value in copied]
        assert list(filter(None, texts)) == own_words
        assert [t["question"] for t in turns] == re.findall(r'"question-text">(.*?)<', self.page)
        picked = [str(file["pages"][0]) for turn in turns for file in turn["picked"]]
        assert picked == re.findall(r"PDF, page (\d) of", self.page)
        for suffix in ("md", "html"):
            text = re.sub(r'src="data:[^"]*"', "", server.download(suffix))
            assert sorted(ANSWER.findall(text)) == sorted(answers)

        elsewhere = SimpleNamespace(**vars(ADA) | {"session_hash": str(next(self.numbers))})
        saved = server.tab.open(elsewhere, server.session.entry.id)
        assert in_words(markup(saved[server.tab.log])) == words

        stored, earlier = server.stored()["turns"], self.ended.get(server.session.entry.id, [])
        assert stored[: len(earlier)] == earlier
        self.ended[server.session.entry.id] = stored
        self.shown.update(answers)

    def reachable(self, depth=0):
        """Every answer that the stepper leads to, from this turn on."""
        found = set(ANSWER.findall(self.page))
        if depth < len(path := self.server.session.conversation.path):
            for number in range(self.server.session.conversation.version(path[depth])[1]):
                self.see(self.server.click("version", str(depth), str(number + 1)))
                found |= self.reachable(depth + 1)
        return found


@pytest.mark.parametrize(("kind", "seed"), [(ChatTab, 0), (ReasonTab, 1), (CompareTab, 2)])
def test_no_answer_is_lost_and_page_copy_downloads_and_saved_work_agree(
    start, backends, tmp_path_factory, kind, seed
):
    person = Person(start, backends, kind, seed, tmp_path_factory.mktemp("files"))
    person.ask("finish")
    person.check()
    actions = ACTIONS * 2 + ["ask"] * 3 * (kind is not ReasonTab)
    person.random.shuffle(actions)
    for action in actions:
        getattr(person, action)()
        person.check()
    found = set()
    for entry in person.server.entries():
        person.see([person.server.tab.open(ADA, entry)])
        found |= person.reachable()
    assert person.shown and person.shown <= found
