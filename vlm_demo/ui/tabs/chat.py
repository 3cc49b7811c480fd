"""The Chat tab."""

from collections.abc import Iterator

import gradio as gr

from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reply import follow
from vlm_demo.tasks.reports import conversation_record
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import welcome_html
from vlm_demo.ui.marks import labels_of, mark_annotations, mark_html
from vlm_demo.ui.saved_tab import SavedTab
from vlm_demo.ui.saved_work import SavedWork
from vlm_demo.ui.widgets.answer_view import answer_html, download_buttons, question_html
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import Values, action_button
from vlm_demo.ui.widgets.markdown import LATEX_DELIMITERS
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel


class ChatTab(SavedTab):
    name, noun, width = "chat", "conversation", 5

    def main_column(self) -> None:
        invitation = "Drop in a chart, a photo, a PDF or a video"
        invitation += ", or try an example." if self.examples else "."
        # Messages arrive as HTML that we rendered and escaped, with their own buttons:
        # Gradio's would copy and edit that HTML, not the text.
        self.log = gr.Chatbot(
            elem_id="chat-log",
            label="Conversation",
            show_label=False,
            height=None,
            autoscroll=False,  # Gradio's would not let go while text streams; page.js follows
            render_markdown=False,
            sanitize_html=False,  # it would strip the buttons' data attributes
            allow_tags=False,
            latex_delimiters=LATEX_DELIMITERS,
            buttons=[],
            feedback_options=None,
            placeholder=welcome_html("Ask about your own files", invitation, self.examples),
        )
        self.composer = Composer("chat", self.sessions.get)

    def side_column(self) -> set:
        with gr.Column(elem_classes="panel-card"):
            picker = ModelPicker(self.runtime, "chat-model")
        with gr.Accordion("Settings", open=False, elem_id="chat-settings"):
            self.sides = [(picker, SettingsPanel(self.runtime))]
        return set()

    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        chat, ((options, reply),) = self.runtime.chat, turn.sides
        events = chat.answer(reply.model, turn.messages(), options, session.passwords, action)
        return follow([(reply, events)], action)

    def draw(self, session: SavedWork) -> list[dict[str, str]]:
        log, path, labels = [], session.conversation.path, labels_of(session)
        for turn in path:
            actions = self._last_actions(turn) if turn is path[-1] else []
            answer = answer_html(session, turn, turn.replies[0], actions) + mark_html(labels, turn)
            log.append({"role": "user", "content": question_html(session, turn)})
            log.append({"role": "assistant", "content": answer})
        return log

    def _last_actions(self, turn: Turn) -> list[str]:
        (reply,) = turn.replies
        actions = [action_button("retry", turn.depth, "Retry", hint="With the current settings")]
        if reply.seen and reply.seen.higher_detail and not reply.error:
            label = f"Ask again in {reply.seen.higher_detail} detail"
            actions.append(action_button("detail", turn.depth, label))
        return [*actions, download_buttons(self.name)]

    def record(self, session: SavedWork) -> Record:
        sources, labels = session.evidence.annotations, labels_of(session)
        return conversation_record(
            session.conversation,
            lambda turn: [sources(turn, *turn.replies) + mark_annotations(labels, turn)],
        )
