"""The Reason tab: its layout, and what each action does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Message
from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.conversation import Conversation, Side, Turn
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.reason import revisions
from vlm_demo.tasks.reason.chain import Step
from vlm_demo.tasks.reason.prompts import check_chain_text, read_chain_file, read_prompts
from vlm_demo.tasks.reason.report import AGREEMENT, flags, reason_record, tally_lines
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.task import MAX_CHAINS, ReasonOptions, new_run
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import welcome_html
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.saved_tab import SavedTab
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.widgets.answer_view import (
    answer_html,
    download_buttons,
    question_html,
    reply_html,
    text_html,
)
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    Click,
    Values,
    action_button,
    actions_html,
    board,
    notes_html,
    notice_html,
)
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel
from vlm_demo.ui.widgets.tray import FileCard, sent_files

_EDITOR_BUTTONS = "edit=Save and summarise,edit-continue=Save and continue"


class ReasonTab(SavedTab):
    """Each question is a conversation of its own, whose turns are the versions of one run."""

    name, noun = "reason", "question"

    def main_column(self) -> None:
        self._welcome = welcome_html(
            "See the reasoning, then test it",
            "One call answers directly, one reasons in steps, and a third weighs those steps."
            " Change a step to see whether the answer follows.",
            self.examples,
        )
        self.composer = Composer("reason", self.sessions.get)
        self.log = board(self._welcome, "reason-log")

    def side_column(self) -> set:
        runtime = self.runtime
        self._most_chars = runtime.settings.limits.message_chars
        with gr.Column(elem_classes="panel-card"):
            picker = ModelPicker(runtime, "reason-model", "Reasoner")
            self.summariser = ModelPicker(
                runtime,
                "reason-summariser",
                "Summariser",
                runtime.settings.summary_model,
                no_model="Same as the reasoner",
            )
            self._count = gr.Radio(
                list(range(1, MAX_CHAINS + 1)), value=1, label="Chains", elem_id="reason-chains"
            )
        own_chain = {"elem_id": "reason-own-chain", "elem_classes": "takes-drops"}
        with gr.Accordion("Bring your own chain", open=False, **own_chain):
            self._given = gr.Textbox(
                label="Chain",
                info="Your next question is answered from this, with no new chain.",
                lines=4,
                max_lines=12,
            )
            upload = gr.UploadButton("Load from a file", size="sm")
            upload.upload(self._load_chain, upload, [self._given, self.composer.notice], **QUIETLY)
        with gr.Accordion("Settings", open=False, elem_id="reason-settings"):
            self.sides = [(picker, SettingsPanel(runtime))]
            self._prompts = gr.File(
                label="Replace the prompts (TOML)", height=130, elem_classes="takes-drops"
            )
        return {self.summariser.dropdown, self._count, self._given, self._prompts}

    def pickers(self) -> list[ModelPicker]:
        return [*super().pickers(), self.summariser]

    def _load_chain(self, upload: str) -> tuple[str | dict, str]:
        try:
            return read_chain_file(Path(upload), Path(upload).name, self._most_chars), ""
        except InputError as error:
            return gr.skip(), notice_html(error)

    def draw(self, session: SavedWork) -> str:
        turn = session.conversation.leaf
        return _run_html(session, turn, turn.run) if turn and turn.run else self._welcome

    def record(self, session: SavedWork) -> Record:
        turn, run = _on_view(session)
        stages = {"direct": run.direct, "summary": run.summary}
        shown = {name: session.evidence.annotations(turn, r) for name, r in stages.items() if r}
        return reason_record(run, _earlier_runs(session.conversation, turn), shown)

    def own_controls(self, session: SavedWork) -> dict:
        _, run = _on_view(session)
        summariser = run.summary.model if run.summary else run.direct.model
        apart = summariser != run.direct.model and self.summariser.offers(summariser)
        return {self.summariser.dropdown: summariser if apart else "", self._count: len(run.drafts)}

    def used_up(self) -> dict:
        return {self._given: ""}

    def upcoming(self, session: SavedWork, values: Values) -> list[Upcoming]:
        return [Upcoming(reply.model, options) for options, reply in self.chosen(values)]

    def new_turn(self, session: SavedWork, values: Values, text: str) -> Turn:
        options = self._options(session, values, text)
        given = (values[self._given] or "").strip() or None
        given = given and check_chain_text(given, "The chain", self._most_chars)
        run = new_run(Message("user", text), options, values[self._count], given)
        session.put_away()
        return Turn(text, (Side(options.chat, run.direct),), run=run)

    def add(self, session: SavedWork, turn: Turn, cards: list[FileCard]) -> Turn:
        """New files replace the last question's; with none, those are asked about again."""
        session.begin_anew()
        session.tray.sent = cards or session.tray.sent
        turn = replace(turn, files=sent_files(session.tray.sent))
        run = turn.run and replace(turn.run, question=turn.question)
        return session.add(replace(turn, run=run), None)

    def ask_again(self, session: SavedWork, values: Values, text: str) -> Turn:
        return self.add(session, self.new_turn(session, values, text), [])

    def revise(self, session: SavedWork, values: Values, click: Click) -> Turn | None:
        old, before = _on_view(session)
        options = self._options(session, values, old.text)
        turn, run = replace(old, files=sent_files(session.tray.sent)), before
        if click.name == "delete":
            turn = old
        elif turn.question != run.question:  # other pages, or a file less
            run = replace(run, question=turn.question, direct=Reply(options.model))
        if click.name == "summarise":
            run = revisions.summarised(replace(run, origin="Summarised again"), options)
        elif place := revisions.find_step(run, click.id):
            run = self._change_step(run, place, click, options)
        else:
            return None
        if run.summary and not before.summary:
            run = replace(run, origin=f"{before.origin}, then {run.origin.lower()}")
        return session.add(replace(turn, sides=(Side(options.chat, run.direct),), run=run), None)

    def _change_step(
        self, run: ReasonRun, place: revisions.Place, click: Click, options: ReasonOptions
    ) -> ReasonRun:
        if click.name == "delete":
            return revisions.deleted(run, place)
        if click.name == "continue":
            run = replace(run, origin=f"Continued from {place}")
            return revisions.continued(run, place, options)
        content = check_chain_text(click.value, "The step", self._most_chars)
        run = revisions.edited(run, place, content)
        if click.name == "edit-continue":
            return revisions.continued(run, place, options)
        return revisions.summarised(run, options)

    def _options(self, session: SavedWork, values: Values, question: str) -> ReasonOptions:
        ((chat, reply),), prompts = self.chosen(values), self.runtime.prompts
        self.runtime.chat.check(question, chat)
        if upload := values[self._prompts]:
            prompts = read_prompts(Path(upload), Path(upload).name, self._most_chars)
        summariser = self.summariser.read(values) or reply.model
        return ReasonOptions(reply.model, summariser, chat, prompts, session.passwords)

    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        if turn.run and turn.run.summary:
            options = self._options(session, values, turn.text)
            yield from self.runtime.reason.advance(turn.run, options, action)


def _on_view(session: SavedWork) -> tuple[Turn, ReasonRun]:
    turn = session.conversation.leaf
    if not (turn and turn.run):
        raise InputError(NOT_OPEN)
    return turn, turn.run


def _earlier_runs(conversation: Conversation, turn: Turn) -> list[ReasonRun]:
    """Those shown below a version. One with no summary was only a step on the way to the next."""
    runs = [each.run for each in conversation.turns[: conversation.turns.index(turn)] if each.run]
    return [run for run in runs if run is runs[0] or run.summary]


def _run_html(session: SavedWork, turn: Turn, run: ReasonRun) -> str:
    idle = not session.busy
    downloads = [download_buttons(session.kind)] if idle else []
    direct = answer_html(session, turn, run.direct, notes=())
    chains = "".join(_draft(run, index, session.previews, idle) for index in range(len(run.drafts)))
    several = len(run.drafts) > 1
    blocks = [
        f'<div class="asked">{question_html(session, turn, editable=False)}</div>',
        f'<div class="outcome">{_mark(run)}{actions_html(downloads)}{notes_html(run.notes)}</div>',
        _column("direct", "Direct answer", direct),
        _column(
            "chain several" if several else "chain",
            f"{len(run.drafts)} reasoning chains" if several else "Reasoning chain",
            f'{_tally(run) if several else ""}<div class="drafts">{chains}</div>',
        ),
        _column("summary", "Summary", _summary(session, turn, run, idle)),
        *(_earlier(old) for old in reversed(_earlier_runs(session.conversation, turn))),
    ]
    return "\n\n".join(blocks)


def _column(kind: str, heading: str, content: str) -> str:
    return f'<section class="pane {kind}"><h3>{heading}</h3>{content}</section>'


def _mark(run: ReasonRun) -> str:
    if run.agree is None:
        return ""
    sign, kind = ("=", "agree") if run.agree else ("≠", "differ")
    return f'<p class="mark {kind}" role="status"><b>{sign}</b> {AGREEMENT[run.agree]}</p>'


def _tally(run: ReasonRun) -> str:
    votes = "".join(f"<li>{plain(text)} <b>{share}</b></li>" for text, share in tally_lines(run))
    return f'<ul class="tally" aria-label="Answers of the chains">{votes}</ul>' if votes else ""


def _draft(run: ReasonRun, index: int, previews: Previews, idle: bool) -> str:
    draft = run.drafts[index]
    heading = f"<h4>Chain {index + 1}</h4>" if len(run.drafts) > 1 else ""
    body = _chain(run, index, idle)
    if draft.reply:
        body = reply_html(draft.reply, body, previews, notes=())
    else:
        body += '<p class="facts">Supplied or edited by you</p>'
    return f'<div class="draft">{heading}{body}</div>'


def _chain(run: ReasonRun, index: int, editable: bool = False) -> str:
    chain = run.drafts[index].chain
    steps = "".join(
        _step(step, n + 1, f"{index}.{n}" if editable else None, _flags(flags(run, index, n)))
        for n, step in enumerate(chain.steps)
    )
    ending = f'<div class="chain-answer"><b>Its answer</b>{text_html(chain.answer)}</div>'
    ending = ending * bool(chain.answer) + _flags(flags(run, index))
    return f'<div class="steps" role="list">{steps}</div>{ending}'


def _flags(problems: Sequence[str]) -> str:
    return "".join(f'<p class="problem">{plain(problem)}</p>' for problem in problems)


def _step(step: Step, number: int, target: str | None, problems: str) -> str:
    buttons = target and [
        action_button("edit", target, "Edit", step.content),
        action_button("delete", target, "Delete"),
        action_button("continue", target, "Continue", hint="Write the chain again after this step"),
    ]
    return (
        f'<div class="step" role="listitem" data-editable="{_EDITOR_BUTTONS}">'
        f'<p class="step-title"><span>{number}</span>{plain(step.title or f"Step {number}")}</p>'
        f"{text_html(step.content)}{problems}{actions_html(buttons or [])}</div>"
    )


def _summary(session: SavedWork, turn: Turn, run: ReasonRun, idle: bool) -> str:
    again = [action_button("summarise", "", "Summarise again")] if idle else []
    if run.summary is None:
        return f'<p class="hint">The chain has changed.</p>{actions_html(again)}'
    return answer_html(session, turn, run.summary, again, notes=())


def _earlier(run: ReasonRun) -> str:
    chains = "".join(f'<div class="draft">{_chain(run, n)}</div>' for n in range(len(run.drafts)))
    summary = text_html(run.summary.text) if run.summary else ""
    return (
        f'<section class="pane earlier"><h3>Earlier result: {plain(run.origin.lower())}</h3>'
        f'<div class="drafts">{chains}<div class="draft"><h4>Summary</h4>'
        f"{summary or '<p class=hint>None was written.</p>'}{_mark(run)}</div></div></section>"
    )
