"""The files panel as HTML: thumbnails, page picking and passwords."""

from vlm_demo.core.messages import Attachment
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.widgets.controls import action_button, action_form, thumbnail_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import WINDOW, FileCard, Tray

EMPTY_FILES = (
    '<h2>Files</h2><p class="hint">Attach, drop or paste images, PDFs and videos into the'
    " message box. A document's pages appear here for you to pick.</p>"
)


def files_html(tray: Tray) -> str:
    tray.follow_indexes()  # every change of files is drawn, so this one place sees them all
    cards = [_card(tray, card, sent=False) for card in tray.waiting]
    cards += [_card(tray, card, sent=True) for card in reversed(tray.in_use)]
    return f"<h2>Files</h2>{''.join(cards)}" if cards else EMPTY_FILES


def describe_file(attachment: Attachment) -> str:
    kind = {"image": "Image", "pdf": "PDF", "video": "Video"}[attachment.kind]
    if attachment.pages:
        noun = "page" if len(attachment.pages) == 1 else "pages"
        return f"{kind}, {noun} {format_pages(attachment.pages)} of {attachment.page_count:,}"
    return f"{kind}, {attachment.page_count:,} pages" if attachment.page_count > 1 else kind


def indexing_html(card: FileCard) -> str:
    """assets/documents.js asks for this again for as long as it is `data-live`."""
    if (indexing := card.indexing) is None:
        return ""
    if not indexing.finished:
        cancel = action_button("cancel-index", card.id, "Cancel", hint=f"Stop indexing {card.name}")
        content, live = f'<p class="working">{plain(indexing.status)}</p>{cancel}', " data-live"
    else:
        resume = action_button("resume-index", card.id, "Resume") if card.index_cancelled else ""
        content, live = f'<p class="hint">{plain(indexing.status)}</p>{resume}', ""
    return f'<div class="indexing" data-card="{card.id}"{live}>{content}</div>'


def _card(tray: Tray, card: FileCard, sent: bool) -> str:
    attachment = card.attachment
    picture, body, facts = "", "", "Locked" if card.locked else "Cannot be used"
    if card.locked:
        body = action_form("unlock", card.id, "Password", "Unlock", kind="password")
    elif attachment:
        facts = describe_file(attachment) + ("" if sent else " · not sent yet")
        if attachment.page_count > 1:
            body = indexing_html(card) + _page_picker(tray, card, attachment)
        else:
            picture = thumbnail_html(tray.thumbnail(attachment))
    remove = action_button("remove", card.id, "Remove", hint=f"Remove {card.name}") if sent else ""
    problem = card.problem and f'<p class="problem">{plain(for_visitor(card.problem))}</p>'
    return (
        f'<section class="file-card"><header>{picture}<div><strong>{plain(card.name)}</strong>'
        f'<span class="hint">{facts}</span></div>{remove}</header>{problem}{body}</section>'
    )


def _page_picker(tray: Tray, card: FileCard, attachment: Attachment) -> str:
    picked = attachment.pages or ()
    shown = range(card.first_shown, min(card.first_shown + WINDOW, attachment.page_count + 1))
    pages = "".join(
        f'<button type="button" class="page" data-action="toggle" data-id="{card.id}"'
        f' data-value="{page}" aria-pressed="{str(page in picked).lower()}"'
        f' aria-label="Page {page}">{thumbnail_html(tray.thumbnail(attachment, page))}'
        f"<span>{page}</span></button>"
        for page in shown
    )
    pager = ""
    if attachment.page_count > WINDOW:
        back = action_button("show", card.id, "‹ Earlier", shown[0] - 1, enabled=shown[0] > 1)
        more = shown[-1] < attachment.page_count
        on = action_button("show", card.id, "Later ›", shown[-1] + 1, enabled=more)
        pager = f'<nav>{back}<span class="hint">{shown[0]}–{shown[-1]}</span>{on}</nav>'
    form = action_form(
        "pick", card.id, "Pages, such as 1, 3-5", "Pick", card.refused_pages or format_pages(picked)
    )
    hint = "" if picked or card.problem else f'<p class="hint">{_unpicked(tray, attachment)}</p>'
    return f'<div class="pages">{pages}</div>{pager}{form}{hint}'


def _unpicked(tray: Tray, attachment: Attachment) -> str:
    if not tray.indexes:
        return "With none picked, every page is read."
    if tray.searches(attachment):
        return "With none picked, each question searches for its own pages."
    return "With none picked, all are read if there is room."
