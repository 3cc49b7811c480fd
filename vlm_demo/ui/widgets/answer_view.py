"""Questions and answers as HTML. Derived from the conversation, and never read back."""

from collections.abc import Sequence

from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reply import Reply, summarise_run
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.saved_work import SavedWork
from vlm_demo.ui.widgets.controls import (
    action_button,
    actions_html,
    copy_button,
    notes_html,
    notice_html,
    phrases_html,
    thumbnail_html,
)
from vlm_demo.ui.widgets.files_view import describe_file
from vlm_demo.ui.widgets.markdown import plain, render_markdown


def question_html(session: SavedWork, turn: Turn, editable: bool = True) -> str:
    question, tray = turn.question, session.tray
    files = "".join(
        f"<figure>{thumbnail_html(tray.thumbnail(file, (file.pages or (1,))[0]))}"
        f"<figcaption>{plain(file.name)}<span>{describe_file(file)}</span></figcaption></figure>"
        for file in question.attachments
    )
    strip = f'<div class="attached">{files}</div>' if files else ""
    text = f'<div class="question-text">{plain(question.text)}</div>'
    edit = [action_button("edit", turn.depth, "Edit", turn.text)] * editable
    content = strip + text + actions_html(_stepper(session, turn) + edit)
    return f'<div class="question" data-editable="edit=Ask again">{content}</div>'


def _stepper(session: SavedWork, turn: Turn) -> list[str]:
    number, count = session.conversation.version(turn)

    def step(to: int, sign: str, name: str) -> str:
        enabled = 1 <= to <= count and not session.busy
        return action_button("version", turn.depth, sign, to, name, enabled, spoken=name)

    back, on = step(number - 1, "‹", "Previous version"), step(number + 1, "›", "Next version")
    label = f'<span role="status">Version {number} of {count}</span>'
    return [f'<div class="versions">{back}{label}{on}</div>'] * (count > 1)


def download_buttons(tab: str) -> str:
    buttons = "".join(
        action_button("export", tab, label, suffix, spoken=f"Download {label}")
        for suffix, label in (("html", "HTML"), ("md", "Markdown"), ("json", "JSON"))
    )
    return f'<div class="downloads"><span aria-hidden="true">Download</span>{buttons}</div>'


def answer_html(
    session: SavedWork,
    turn: Turn,
    reply: Reply,
    actions: Sequence[str] = (),
    body: str = "",
    notes: Sequence[str] | None = None,
) -> str:
    """A reply with its evidence and its Copy button. `body` stands in for its text."""
    if sources := session.evidence.of(turn, reply):
        body = (body or sources.marked(text_html(sources.answer.text))) + sources.html()
    actions = [*copy_button(reply.text), *actions]
    return reply_html(reply, body or text_html(reply.text), session.previews, actions, notes)


def reply_html(
    reply: Reply,
    body: str,
    previews: Previews,
    actions: Sequence[str] = (),
    notes: Sequence[str] | None = None,
) -> str:
    """`body`, and how the reply is getting on. `notes` stand in for its own."""
    parts = [body]
    if reply.checking or not reply.finished:
        status = "Writing" if reply.text and not reply.checking else reply.status
        parts.append(f'<p class="working" role="status">{plain(status)}</p>')
    if reply.error:
        parts.append(notice_html(reply.error))
    elif reply.done and not reply.text and reply.done.finish_reason != "cancelled":
        parts.append('<p class="hint">The model gave an empty answer. Try asking another way.</p>')
    parts.append(notes_html(reply.notes if notes is None else notes))
    if reply.done:
        ending = f"ended-{reply.done.finish_reason}"
        facts = phrases_html(f"{reply.model} · {summarise_run(reply.done)}")
        parts.append(f'<p class="facts {ending}">{facts}</p>')
    if reply.finished:
        parts += [_seen_html(reply, previews), actions_html(actions)]
    return f'<div class="reply">{"".join(parts)}</div>'


def text_html(text: str) -> str:
    return f'<div class="answer-text">{render_markdown(text)}</div>' if text else ""


def _seen_html(reply: Reply, previews: Previews) -> str:
    """The "What the model saw" fold: the pictures as scaled, and the prompt."""
    if (seen := reply.seen) is None:
        return ""
    figures, lines = [], []
    for each in seen.pictures:
        url, size = previews.scaled_url(seen, each), "{}×{} pixels".format(*each.scaled.canvas)
        picture = f'<a href="{url}" target="_blank"><img src="{url}" alt="" loading="lazy"></a>'
        figures.append(
            f"<figure>{picture if url else thumbnail_html(None)}<figcaption>{plain(each.caption)}"
            f"<span>{size}</span></figcaption></figure>"
        )
        lines.append(f"{each.caption}, {size}")
    if seen.prompt is not None:
        content = (
            f'<div class="attached">{"".join(figures)}</div>'
            f'<p class="hint">{reply.prompt_tokens:,} prompt tokens of {seen.context_tokens:,},'
            f" at {seen.detail} detail</p><pre>{plain(seen.prompt)}</pre>"
        )
    else:
        content = notes_html(lines)
        content += '<p class="hint">The prompt and the scaled pictures are not saved.</p>'
    return f'<details class="seen"><summary>What the model saw</summary>{content}</details>'
