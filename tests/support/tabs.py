"""One person on Chat, Reason or Compare, through the tab's own handlers and without a browser."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import gradio as gr

from vlm_demo.ui.saved_work import Saving
from vlm_demo.ui.widgets.controls import Click

ADA = SimpleNamespace(username="ada", session_hash="page", cookies={})


class Started:
    """One tab of a freshly started server. `ask` and `click` yield the page's updates."""

    def __init__(self, runtime, kind):
        self.saving = Saving(runtime)
        # Nothing is served, and Gradio would build a web app twice.
        with (
            patch("gradio.routes.App.create_app"),
            patch("gradio.Blocks.get_config_file"),
            gr.Blocks() as page,
        ):
            self.tab = kind(page, runtime, self.saving)
        self.values = defaultdict(str, {each: each.value for each in self.tab.everything})

    @property
    def session(self):
        return self.tab.sessions.get(ADA)

    def entries(self):
        entries = self.saving.history.entries("user:ada")
        return [entry.id for entry in entries if entry.kind == self.tab.name]

    def open(self):
        return self.tab.open(ADA, self.entries()[0])

    def stored(self):
        return self.saving.history.load("user:ada", self.session.entry.id)[1]

    def ask(self, text, *files):
        self.values[self.tab.composer.sent] = {"text": text, "files": list(map(str, files))}
        return self.tab.send(self.values, ADA)

    def click(self, action, target="0", value=""):
        event = SimpleNamespace(action=action, id=target, value=value)
        return self.tab.click(self.values, ADA, event)

    def on_file(self, action, card, value=""):
        self.session.tray.act(Click(action, card.id, value))
        self.session.save()

    def download(self, suffix):
        return self.tab.download(ADA, suffix)[1]

    def replies(self):
        return [reply for turn in self.session.conversation.path for reply in turn.replies]

    def texts(self):
        return [(reply.text, reply.done.finish_reason) for reply in self.replies()]


def run_until(steps, word):
    return next(step for step in steps if word in str(list(step.values())))
