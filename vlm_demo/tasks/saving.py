"""The stored JSON of a conversation, as docs/saved.md describes it.

Every later release must read this. Each field is spelt out, so that changing a class cannot
change the format; a new field is optional when it is read, or comes with a migration.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from vlm_demo.backends.contract import Scaled
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Timings, Token, Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.tasks.conversation import Conversation, SentFile, Side, Turn
from vlm_demo.tasks.reason.chain import Chain, Step
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reply import PageUsed, Reply, Seen, SeenPicture, settings_json

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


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
    compared = len(turn.sides) > 1
    return {
        "question": turn.text,
        "files": _write_files(turn.files),
        "sides": [
            {"settings": settings_json(options), "reply": _write_reply(reply, with_tokens=compared)}
            for options, reply in turn.sides
        ],
        "in_turn": turn.in_turn,
        **({"run": _write_run(turn.run)} if turn.run else {}),
    }


def _read_turn(form: Json) -> Turn:
    sides = (Side(_read_settings(s["settings"]), _read_reply(s["reply"])) for s in form["sides"])
    turn = Turn(form["question"], tuple(sides), _read_files(form["files"]), in_turn=form["in_turn"])
    return replace(turn, run=_read_run(form["run"], turn)) if "run" in form else turn


def _write_files(files: Iterable[SentFile]) -> list[Json]:
    return [
        {
            "sha256": file.digest,
            "name": file.name,
            "kind": file.kind,
            "page_count": file.page_count,
            "pages": list(file.pages) if file.pages else None,
            "depth": depth,
            "example": example,
        }
        for file, depth, example in files
    ]


def _read_files(forms: Iterable[Json]) -> tuple[SentFile, ...]:
    def attachment(form: Json) -> Attachment:
        pages = tuple(form["pages"]) if form["pages"] else None
        return Attachment(form["sha256"], form["name"], form["kind"], form["page_count"], pages)

    return tuple(SentFile(attachment(form), form["depth"], form["example"]) for form in forms)


def _read_settings(form: Json) -> ChatOptions:
    """The reverse of `settings_json`."""
    sampling = Sampling(
        max_tokens=form["max_tokens"],
        temperature=form["temperature"],
        top_p=form["top_p"],
        seed=form["seed"],
    )
    return ChatOptions(
        sampling, detail=form["detail"], system=form["system"], pictures_only=form["pictures_only"]
    )


def _write_reply(reply: Reply, with_tokens: bool = False) -> Json:
    """One that is still being written is stored as stopped, which it would be after a crash."""
    failed = Done("cancelled", Usage(reply.prompt_tokens, 0), Timings())
    done = failed if reply.error else reply.done or reply.as_stopped()
    form: Json = {
        "model": reply.model,
        "text": reply.streamed,
        "error": str(reply.error) if reply.error else None,
        "finish_reason": done.finish_reason,
        "prompt_tokens": done.usage.prompt_tokens,
        "completion_tokens": done.usage.completion_tokens,
        "first_token_s": done.timings.first_token_s,
        "tokens_per_s": done.timings.tokens_per_s,
        "pages": [{"file": p.file, "page": p.page, "time_s": p.time_s} for p in reply.pages],
        "notes": list(reply.notes),
        "seen": reply.seen and _write_seen(reply.seen),
    }
    if with_tokens:
        form["tokens"] = [
            [start, *map(_write_token, (token, *token.alternatives))]
            for start, token in reply.tokens
        ]
    return form


def _read_reply(form: Json) -> Reply:
    reply = Reply(
        model=form["model"],
        streamed=form["text"],
        tokens=[(start, _read_token(*tokens)) for start, *tokens in form.get("tokens", [])],
        prompt_tokens=form["prompt_tokens"],
        pages=tuple(PageUsed(p["file"], p["page"], p["time_s"]) for p in form["pages"]),
        notes=list(form["notes"]),
        seen=form["seen"] and _read_seen(form["seen"]),
    )
    if form["error"] is None:
        usage = Usage(form["prompt_tokens"], form["completion_tokens"])
        timings = Timings(form["first_token_s"], form["tokens_per_s"])
        reply.done = Done(form["finish_reason"], usage, timings)
    else:
        reply.error = VlmDemoError(form["error"])
    return reply


def _write_seen(seen: Seen) -> Json:
    pictures = [
        {
            "sha256": picture.digest,
            "page": picture.page,
            "printed": picture.printed,
            "caption": picture.caption,
            "size": list(picture.scaled.size),
            "canvas": list(picture.scaled.canvas),
        }
        for picture in seen.pictures
    ]
    return {"family": seen.family, "pictures": pictures, "higher_detail": seen.higher_detail}


def _read_seen(form: Json) -> Seen:
    def picture(each: Json) -> SeenPicture:
        scaled = Scaled(tuple(each["size"]), tuple(each["canvas"]))
        return SeenPicture(each["sha256"], each["page"], each["printed"], each["caption"], scaled)

    return Seen(form["family"], tuple(map(picture, form["pictures"])), form["higher_detail"])


def _write_token(token: Token) -> list[Any]:
    return [token.id, token.data.hex(), round(max(_IMPOSSIBLE, token.logprob), 5)]


def _read_token(form: list[Any], *alternatives: list[Any]) -> Token:
    number, data, logprob = form
    return Token(number, bytes.fromhex(data), logprob, tuple(map(_read_token, alternatives)))


def _write_run(run: ReasonRun) -> Json:
    return {
        "origin": run.origin,
        "chains": [
            {
                "steps": [{"title": s.title, "content": s.content} for s in draft.chain.steps],
                "answer": draft.chain.answer,
                "opening": draft.opening,
                "reply": draft.reply and _write_reply(draft.reply),
            }
            for draft in run.drafts
        ],
        "summary": run.summary and _write_reply(run.summary),
    }


def _read_run(form: Json, turn: Turn) -> ReasonRun:
    drafts = [
        Draft(
            chain=Chain(tuple(Step(s["title"], s["content"]) for s in c["steps"]), c["answer"]),
            reply=c["reply"] and _read_reply(c["reply"]),
            opening=c["opening"],
        )
        for c in form["chains"]
    ]
    summary = form["summary"] and _read_reply(form["summary"])
    return ReasonRun(turn.question, turn.sides[0].reply, drafts, summary, form["origin"])
