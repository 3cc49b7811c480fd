"""The Chat tab: its layout, and what each action does."""

from collections.abc import Iterator

import gradio as gr

from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reports import chat_record
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.ui.assets import welcome_html
from vlm_demo.ui.evidence import findings
from vlm_demo.ui.export import export_buttons
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.tab import Tab, Values
from vlm_demo.ui.widgets.answer_view import answer_html, question_html
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import LATEX_DELIMITERS
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel


class ChatTab(Tab):
    name = "chat"

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving)
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=5, min_width=320, elem_classes="conversation"):
                self.log = self._chatbot()
                self.composer = Composer("chat", self.sessions.get)
                clear = self.clear_button("conversation")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                with gr.Column(elem_classes="panel-card"):
                    self._picker = ModelPicker(self.runtime, "chat-model")
                with gr.Accordion("Settings", open=False, elem_id="chat-settings"):
                    self._settings = SettingsPanel(runtime)
                self.composer.add_files_panel()
        self.listen(set(), [(self._picker, self._settings)], clear)

    def _chatbot(self) -> gr.Chatbot:
        # Messages arrive as HTML that we rendered and escaped, with their own buttons:
        # Gradio's would copy and edit that HTML, not the text.
        return gr.Chatbot(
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
            placeholder=welcome_html(
                "Ask about your own files",
                "Drop in a chart, a photo, a PDF or a video"
                + (", or try an example." if self.examples else "."),
                self.examples,
            ),
        )

    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        ((options, reply),) = turn.sides
        events = self.runtime.chat.answer(
            reply.model, turn.messages(), options, session.passwords, action
        )
        for arrivals in merge({"answer": events}, action):
            for _, event in arrivals:
                reply.apply(event)
            yield [event for _, event in arrivals if isinstance(event, Plan)]

    def draw(self, session: SavedWork) -> list[dict[str, str]]:
        log, path = [], session.conversation.path
        for turn in path:
            actions = self._last_actions(turn) if turn is path[-1] else []
            answer = answer_html(session, turn, turn.replies[0], actions)
            log.append({"role": "user", "content": question_html(session, turn)})
            log.append({"role": "assistant", "content": answer})
        return log

    def _last_actions(self, turn: Turn) -> list[str]:
        (reply,) = turn.replies
        actions = [action_button("retry", turn.depth, "Retry", hint="With the current settings")]
        if reply.seen and reply.seen.higher_detail and not reply.error:
            label = f"Ask again in {reply.seen.higher_detail} detail"
            actions.append(action_button("detail", turn.depth, label))
        return actions + export_buttons(self.name)

    def record(self, session: SavedWork) -> Record:
        return chat_record(
            session.conversation, lambda turn: [findings(session.evidence.of(turn, *turn.replies))]
        )
