"""The Reason tab: its layout, and what each action does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Message
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.reasoning import revisions
from vlm_demo.tasks.reasoning.chain_file import check_chain_text, read_chain_file
from vlm_demo.tasks.reasoning.prompts import read_prompts
from vlm_demo.tasks.reasoning.run import ReasonRun
from vlm_demo.tasks.reasoning.task import MAX_CHAINS, ReasonOptions, new_run
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.ui.answer_view import seen_html
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.composer import Composer
from vlm_demo.ui.controls import QUIETLY, Action, board, notice_html
from vlm_demo.ui.examples_view import welcome_html
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.reason.session import ReasonSession
from vlm_demo.ui.reason.view import run_html
from vlm_demo.ui.saved.saving import Saving
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.tab import Tab, Values, Work

_SAME_MODEL = ("Same as the reasoner", "")


class ReasonTab(Tab[ReasonSession]):
    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving, ReasonSession)
        self._welcome = welcome_html(
            "See the reasoning, then test it",
            "One call answers directly, one reasons in steps, and a third weighs those steps."
            " Change a step to see whether the answer follows.",
            self.examples,
        )
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self.composer = Composer("reason", self.sessions.get)
                self.log = board(self._welcome, "reason-log")
                clear = self.clear_button("question")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                self._side_column()
        inputs = {self._summariser, self._count, self._given, self._prompts}
        self.listen(inputs, [(self._picker, self._settings)], clear)
        self._chain_file.upload(
            self._load_chain, self._chain_file, [self._given, self.composer.notice], **QUIETLY
        )

    def _side_column(self) -> None:
        runtime = self.runtime
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "reason-model", "Reasoner")
            self._summariser = gr.Dropdown(
                [_SAME_MODEL, *self._picker.choices()],
                value=runtime.settings.summary_model or "",
                label="Summariser",
                filterable=False,
                elem_id="reason-summariser",
            )
            self._count = gr.Radio(
                list(range(1, MAX_CHAINS + 1)), value=1, label="Chains", elem_id="reason-chains"
            )
        with gr.Accordion(
            "Bring your own chain",
            open=False,
            elem_id="reason-own-chain",
            elem_classes="takes-drops",
        ):
            self._given = gr.Textbox(
                label="Chain",
                info="Your next question is answered from this, with no new chain.",
                lines=4,
                max_lines=12,
            )
            self._chain_file = gr.UploadButton("Load from a file", size="sm")
        with gr.Accordion("Settings", open=False, elem_id="reason-settings"):
            self._settings = SettingsPanel(runtime)
            self._prompts = gr.File(
                label="Replace the prompts (TOML)", height=130, elem_classes="takes-drops"
            )
        self.composer.add_files_panel()

    def _load_chain(self, upload: str) -> tuple[str | dict, str]:
        limit = self.runtime.settings.limits.message_chars
        try:
            return read_chain_file(Path(upload), Path(upload).name, limit), ""
        except InputError as error:
            return gr.skip(), notice_html(str(error))

    def draw(self, session: ReasonSession) -> str:
        run = session.current
        return run_html(session, run) if run else self._welcome

    def own_controls(self, session: ReasonSession) -> dict:
        if (run := session.current) is None:
            return {}
        summariser = run.summary.model if run.summary else run.direct.model
        apart = summariser != run.direct.model and summariser in self.runtime.offered_models
        return {self._summariser: summariser if apart else "", self._count: len(run.drafts)}

    def used_up(self) -> dict:
        return {self._given: ""}

    def upcoming(self, session: ReasonSession, values: Values) -> list[Upcoming]:
        return [Upcoming(values[self._picker.dropdown], self._settings.read(values))]

    def prepare(
        self, session: ReasonSession, values: Values, question: str
    ) -> Callable[[list[FileCard]], Work]:
        options = self._options(session, values, question)
        given = (values[self._given] or "").strip() or None
        if given:
            given = check_chain_text(given, "The chain", self.runtime.settings.limits.message_chars)
        run = new_run(Message("user", question), options, values[self._count], given)
        session.put_away()

        def record(cards: list[FileCard]) -> Work:
            session.start(run, cards, options.chat)
            return partial(self._advance, session, run, options)

        return record

    def act(self, session: ReasonSession, values: Values, action: Action) -> Work | None:
        run = session.current
        if run is None:
            return None
        options = self._options(session, values, run.question.text)
        question = session.question(run.question.text, [])
        if question != run.question and action.name != "delete":  # other pages, or a file less
            run = replace(run, question=question, direct=Reply(options.model))
        if action.name == "summarise":
            revised = revisions.summarised(replace(run, origin="Summarised again"), options)
        elif place := revisions.find_step(run, action.id):
            revised = self._change_step(run, place, action, options)
        else:
            return None
        session.revise(revised, options.chat)
        current = session.current
        return (
            partial(self._advance, session, current, options)
            if current and current.summary
            else None
        )

    def _change_step(
        self, run: ReasonRun, place: revisions.Place, action: Action, options: ReasonOptions
    ) -> ReasonRun:
        if action.name == "delete":
            return revisions.deleted(run, place)
        if action.name == "continue":
            return revisions.continued(
                replace(run, origin=f"Continued from {place}"), place, options
            )
        limit = self.runtime.settings.limits.message_chars
        run = revisions.edited(run, place, check_chain_text(action.value, "The step", limit))
        if action.name == "edit-continue":
            return revisions.continued(run, place, options)
        return revisions.summarised(run, options)

    def _options(self, session: ReasonSession, values: Values, question: str) -> ReasonOptions:
        chat, prompts = self._settings.read(values), self.runtime.prompts
        self.runtime.chat.check(question, chat)
        if upload := values[self._prompts]:
            limit = self.runtime.settings.limits.message_chars
            prompts = read_prompts(Path(upload), Path(upload).name, limit)
        model = values[self._picker.dropdown]
        return ReasonOptions(
            model, values[self._summariser] or model, chat, prompts, session.passwords
        )

    def _advance(
        self,
        session: ReasonSession,
        run: ReasonRun,
        options: ReasonOptions,
        cancellation: Cancellation,
    ) -> Iterator[None]:
        for plans in self.runtime.reason.advance(run, options, cancellation):
            for reply, plan in plans:
                column = (
                    "direct"
                    if reply is run.direct
                    else "summary"
                    if reply is run.summary
                    else "chain"
                )
                session.seen[column] = seen_html(plan, session.previews)
            yield
