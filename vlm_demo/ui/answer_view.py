"""Questions and answers as HTML. Derived from the conversation, and never read back."""

from collections.abc import Sequence

from vlm_demo.core.messages import Message
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.reply import Reply, summarise_run
from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.controls import action_button, notice_html, phrases_html
from vlm_demo.ui.evidence.seen import Seen, scaled_url
from vlm_demo.ui.evidence.state import Evidence
from vlm_demo.ui.evidence.view import evidence_html, mark_not_found
from vlm_demo.ui.files_view import describe_file, thumbnail_html
from vlm_demo.ui.markdown import plain, render_markdown
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.tray import Tray


def question_html(
    question: Message, tray: Tray, actions: Sequence[str] = (), later: int = 0
) -> str:
    files = "".join(
        f"<figure>{thumbnail_html(tray.thumbnail(file, (file.pages or (1,))[0]))}"
        f"<figcaption>{plain(file.name)}<span>{describe_file(file)}</span></figcaption></figure>"
        for file in question.attachments
    )
    strip = f'<div class="attached">{files}</div>' if files else ""
    text = f'<div class="question-text">{plain(question.text)}</div>'
    content = strip + text + actions_html(actions)
    cost = f" and drop {later} later question{'s' * (later > 1)}" if later else ""
    return f'<div class="question" data-editable="edit=Ask again{cost}">{content}</div>'


def reply_html(
    reply: Reply,
    seen: str = "",
    actions: Sequence[str] = (),
    body: str | None = None,
    notes: Sequence[str] | None = None,
    evidence: Evidence | None = None,
) -> str:
    """`body` and `notes` stand in for the reply's own text and notes."""
    parts = [text_html(reply.text) if body is None else body]
    if evidence:
        text = mark_not_found(text_html(evidence.answer.text), evidence.not_found or ())
        parts = [text if body is None else body, evidence_html(evidence)]
    if not reply.finished:
        status = "Writing" if reply.text else reply.status
        parts.append(f'<p class="working" role="status">{plain(status)}</p>')
    if reply.error:
        parts.append(notice_html(str(reply.error)))
    elif reply.done and not reply.text and reply.done.finish_reason != "cancelled":
        parts.append('<p class="hint">The model gave an empty answer. Try asking another way.</p>')
    parts.append(notes_html(reply.notes if notes is None else notes))
    if reply.done:
        ending = f"ended-{reply.done.finish_reason}"
        facts = phrases_html(f"{reply.model} · {summarise_run(reply.done)}")
        parts.append(f'<p class="facts {ending}">{facts}</p>')
    if reply.finished:
        parts += [seen, actions_html(actions)]
    return f'<div class="reply">{"".join(parts)}</div>'


def text_html(text: str) -> str:
    return f'<div class="answer-text">{render_markdown(text)}</div>' if text else ""


def copy_button(text: str) -> list[str]:
    return [action_button("copy", "", "Copy", text)] if text else []


def notes_html(notes: Sequence[str]) -> str:
    items = "".join(f"<li>{plain(for_visitor(note))}</li>" for note in notes)
    return f'<ul class="notes">{items}</ul>' if items else ""


def actions_html(actions: Sequence[str]) -> str:
    return f'<div class="actions">{"".join(actions)}</div>' if actions else ""


def seen_html(plan: Plan, previews: Previews) -> Seen:
    """The "What the model saw" fold: the pictures as scaled, and the prompt."""
    figures = []
    for view, scaled in zip(plan.views, plan.prepared.pictures, strict=True):
        url = scaled_url(view, scaled, previews)
        picture = f'<a href="{url}" target="_blank"><img src="{url}" alt="" loading="lazy"></a>'
        figures.append(
            f"<figure>{picture if url else thumbnail_html(None)}<figcaption>{plain(view.caption)}"
            f"<span>{scaled.canvas[0]}×{scaled.canvas[1]} pixels</span></figcaption></figure>"
        )
    html = (
        '<details class="seen"><summary>What the model saw</summary>'
        f'<div class="attached">{"".join(figures)}</div>'
        f'<p class="hint">{plan.prepared.prompt_tokens:,} prompt tokens of'
        f" {plan.spec.context_tokens:,}, at {plan.request.detail} detail</p>"
        f"<pre>{plain(plan.prepared.prompt)}</pre></details>"
    )
    return Seen.of(html, plan, previews)
