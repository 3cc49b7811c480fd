"""The stored JSON of a conversation, as docs/saved.md describes it.

Every later release must read this, so a new field has a default, or comes with a migration.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Timings, Token, Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.verdict import Verdict
from vlm_demo.tasks.conversation import Conversation, SentFile, Side, Turn
from vlm_demo.tasks.reason.chain import Chain
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reply import PageUsed, Reply, Seen

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no minus infinity
_adapter = cache(TypeAdapter)


def _fields(source: object, *names: str) -> Json:
    """They are named, so that a class can gain a field without changing the format."""
    return {name: getattr(source, name) for name in names}


def _build(kind: type, form: Json, **renamed: object) -> Any:
    """Each class takes the fields that it knows, so one flat form can fill several nested ones."""
    return _adapter(kind).validate_python(form | renamed)


def write_conversation(conversation: Conversation, files: Iterable[SentFile]) -> Json:
    """`files` are those in use for the next question."""
    numbers: dict[Turn | None, int] = {turn: n for n, turn in enumerate(conversation.turns)}
    turns = [{"parent": numbers.get(t.parent), **_write_turn(t)} for t in conversation.turns]
    return {"turns": turns, "leaf": numbers[conversation.leaf], "files": _write_files(files)}


def read_conversation(body: Json) -> tuple[Conversation, tuple[SentFile, ...]]:
    conversation = Conversation()
    for form in body["turns"]:
        parent = None if form["parent"] is None else conversation.turns[form["parent"]]
        conversation.add(_read_turn(form), parent)
    conversation.leaf = conversation.turns[body["leaf"]]
    return conversation, _read_files(body["files"])


def _write_turn(turn: Turn) -> Json:
    sides = [
        {"settings": settings_json(options), "reply": _write_reply(reply, len(turn.sides) > 1)}
        for options, reply in turn.sides
    ]
    form = {"question": turn.text, "files": _write_files(turn.files), "in_turn": turn.in_turn}
    return form | {"sides": sides} | ({"run": _write_run(turn.run)} if turn.run else {})


def _read_turn(form: Json) -> Turn:
    sides = tuple(
        Side(read_settings(s["settings"]), _read_reply(s["reply"])) for s in form["sides"]
    )
    turn = Turn(form["question"], sides, _read_files(form["files"]), in_turn=form["in_turn"])
    return replace(turn, run=_read_run(form["run"], turn)) if "run" in form else turn


def settings_json(options: ChatOptions) -> Json:
    sampling = _fields(options.sampling, "max_tokens", "temperature", "top_p", "seed")
    return _fields(options, "detail", "system", "pictures_only") | sampling


def read_settings(form: Json) -> ChatOptions:
    return _build(ChatOptions, form, sampling=form)


def _write_files(files: Iterable[SentFile]) -> list[Json]:
    return [
        _fields(file, "name", "kind", "page_count", "pages")
        | {"sha256": file.digest, "depth": depth, "example": example}
        for file, depth, example in files
    ]


def _read_files(forms: Iterable[Json]) -> tuple[SentFile, ...]:
    return tuple(
        SentFile(_build(Attachment, form, digest=form["sha256"]), form["depth"], form["example"])
        for form in forms
    )


def _write_reply(reply: Reply, with_tokens: bool = False) -> Json:
    """One that is still being written is stored as stopped, which it would be after a crash."""
    failed = Done("cancelled", Usage(reply.prompt_tokens, 0), Timings())
    done = failed if reply.error else reply.done or reply.as_stopped()
    form = {
        "model": reply.model,
        "text": reply.streamed,
        "error": str(reply.error) if reply.error else None,
        "finish_reason": done.finish_reason,
        **_fields(done.usage, "prompt_tokens", "completion_tokens"),
        **_fields(done.timings, "first_token_s", "tokens_per_s"),
        "pages": [_fields(page, "file", "page", "time_s") for page in reply.pages],
        "notes": list(reply.notes),
        "seen": reply.seen and _write_seen(reply.seen),
        "verdict": reply.verdict and _write_verdict(reply.verdict),
    }
    if with_tokens:
        form["tokens"] = [[at, *map(_write_token, (t, *t.alternatives))] for at, t in reply.tokens]
    return form


def _read_reply(form: Json) -> Reply:
    failed = form["error"] is not None
    return Reply(
        model=form["model"],
        streamed=form["text"],
        tokens=[(start, _read_token(*tokens)) for start, *tokens in form.get("tokens", [])],
        prompt_tokens=form["prompt_tokens"],
        pages=tuple(_build(PageUsed, page) for page in form["pages"]),
        notes=list(form["notes"]),
        done=None if failed else _build(Done, form, usage=form, timings=form),
        error=VlmDemoError(form["error"]) if failed else None,
        seen=form["seen"] and _read_seen(form["seen"]),
        verdict=_read_verdict(form["verdict"]) if form.get("verdict") else None,
    )


def _write_verdict(verdict: Verdict) -> Json:
    """Without a locked file's text."""
    evidence = [
        _fields(each, "file", "page", "box", "locked")
        | {"sha256": each.digest, "text": "" if each.locked else each.text}
        for each in verdict.evidence
    ]
    opinion = "" if any(each.locked for each in verdict.evidence) else verdict.second_opinion
    form = _fields(verdict, "confidence", "reasons", "not_found")
    return form | {"evidence": evidence, "second_opinion": opinion}


def _read_verdict(form: Json) -> Verdict:
    return _build(Verdict, form, evidence=_with_digests(form["evidence"]))


def _with_digests(forms: Iterable[Json]) -> list[Json]:
    return [form | {"digest": form["sha256"]} for form in forms]


def _write_seen(seen: Seen) -> Json:
    pictures = [
        {"sha256": picture.digest}
        | _fields(picture, "page", "printed", "caption", "box")
        | _fields(picture.scaled, "size", "canvas")
        for picture in seen.pictures
    ]
    passages = [
        {"sha256": passage.digest} | _fields(passage, "file", "page", "printed", "box")
        for passage in seen.passages
    ]
    return _fields(seen, "family", "higher_detail") | {"pictures": pictures, "passages": passages}


def _read_seen(form: Json) -> Seen:
    pictures = [each | {"scaled": each} for each in _with_digests(form["pictures"])]
    return _build(Seen, form, pictures=pictures, passages=_with_digests(form.get("passages", ())))


def _write_token(token: Token) -> list[Any]:
    return [token.id, token.data.hex(), round(max(_IMPOSSIBLE, token.logprob), 5)]


def _read_token(form: list[Any], *alternatives: list[Any]) -> Token:
    number, data, logprob = form
    return Token(number, bytes.fromhex(data), logprob, tuple(map(_read_token, alternatives)))


def _write_run(run: ReasonRun) -> Json:
    chains = [
        {
            "steps": [_fields(step, "title", "content") for step in draft.chain.steps],
            "answer": draft.chain.answer,
            "opening": draft.opening,
            "edited": draft.edited,
            "reply": draft.reply and _write_reply(draft.reply),
        }
        for draft in run.drafts
    ]
    summary = run.summary and _write_reply(run.summary)
    return {
        "origin": run.origin,
        "chains": chains,
        "summary": summary,
        "misreadings": run.misreadings,
    }


def _read_run(form: Json, turn: Turn) -> ReasonRun:
    drafts = [
        Draft(
            _build(Chain, each),
            each["reply"] and _read_reply(each["reply"]),
            each["opening"],
            each.get("edited", False),
        )
        for each in form["chains"]
    ]
    summary = form["summary"] and _read_reply(form["summary"])
    misreadings = [(chain, step, text) for chain, step, text in form.get("misreadings", [])]
    return ReasonRun(
        turn.question, turn.sides[0].reply, drafts, summary, form["origin"], misreadings
    )
