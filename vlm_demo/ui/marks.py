"""Marking an answer right, or correcting it.

A mark is the label of a dataset's row, and no part of the turn. So each answer to one question
about the same files shows the same label, whichever tab, model or version gave it.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reports import Annotations
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.widgets.controls import Click, action_button
from vlm_demo.ui.widgets.markdown import plain

Labels = Mapping[str, str] | None  # None where a dataset could be neither kept nor used

_keys: WeakKeyDictionary[Turn, str] = WeakKeyDictionary()  # each token redraws every turn


def labels_of(session: SavedWork) -> Labels:
    settings = session.runtime.settings
    if not (settings.save or "batch" in settings.tabs):
        return None
    with suppress(VlmDemoError):  # marking will report it
        return session.marks.labels()
    return {}


def mark_html(labels: Labels, turn: Turn, side: int = 0) -> str:
    reply, target = turn.sides[side].reply, f"{turn.depth}.{side}"
    if labels is None or not reply.answered:
        return ""
    label = labels.get(_key(turn))
    is_right = label == reply.text
    right = (
        f'<button type="button" class="action" data-action="right" data-id="{target}"'
        f' data-value="{"undo" * is_right}" aria-pressed="{str(is_right).lower()}">Right</button>'
    )
    correct = action_button("edit", target, "Correct it", label or reply.text)
    state = "In your dataset" if is_right else f"In your dataset as <q>{plain(label or '')}</q>"
    return (
        f'<div class="marking" data-editable="label=Save as the right answer">{right}{correct}'
        f'<span class="hint" role="status">{state if label else ""}</span></div>'
    )


def mark_annotations(labels: Labels, turn: Turn, side: int = 0) -> Annotations:
    """The same, for a download."""
    reply = turn.sides[side].reply
    if not (labels and reply.answered and (label := labels.get(_key(turn)))):
        return Annotations()
    remark = "Marked right." if label == reply.text else f"The right answer, as marked: {label}"
    return Annotations((remark,), {"label": label})


def mark(session: SavedWork, click: Click) -> None:
    """Pressing Right again, or saving an empty correction, takes the row out."""
    sides = {
        f"{turn.depth}.{side}": (turn, side)
        for turn in session.conversation.path
        for side in range(len(turn.sides))
    }
    if click.id not in sides:
        raise InputError(NOT_OPEN)
    (turn, side), labels = sides[click.id], session.marks.labels()
    reply, label = turn.sides[side].reply, click.value.strip()
    if click.name == "right":  # the button says what it showed, which another tab may have changed
        label = "" if click.value else reply.text
    if len(label) > (most := session.runtime.settings.limits.message_chars):
        raise InputError(f"The answer has {len(label):,} characters, over the limit of {most:,}.")
    if not label:
        session.marks.remove(_key(turn))
        return
    messages = turn.messages(side)
    files = {file.digest: file for message in messages for file in message.attachments}
    asked = sum(message.role == "user" for message in messages)
    earlier = session.conversation.path[turn.depth + 1 - asked : turn.depth]
    history = [(t.text, labels.get(_key(t), t.sides[side].reply.text)) for t in earlier]
    answered = [pair for pair in history if pair[1]]
    # Only a right answer shows where the answer is, and pages name no file.
    known = reply.verdict.evidence if reply.verdict and label == reply.text else ()
    pages = sorted({each.page for each in known}) if len(files) == 1 else []
    session.fetch_files()
    session.marks.put(_key(turn), [*files.values()], turn.text, label, answered, pages)


def _key(turn: Turn) -> str:
    """With the questions before it, on which a follow-up's meaning depends."""
    if turn not in _keys:
        asked = (message for message in turn.messages() if message.role == "user")
        facts = [(m.text, [(file.digest, file.pages) for file in m.attachments]) for m in asked]
        _keys[turn] = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
    return _keys[turn]
