"""The stored JSON of questions, answers and reasoning runs, as docs/saved.md describes it.

Every later release must read this. Each field is spelt out, so that changing a class cannot
change the format; a new field must be optional when it is read.
"""

from collections.abc import Iterable
from typing import Any

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Timings, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.tasks.reasoning.chain import Chain, Step
from vlm_demo.tasks.reasoning.run import Draft, ReasonRun
from vlm_demo.tasks.reply import PageUsed, Reply

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


def write_files(files: Iterable[Attachment]) -> list[Json]:
    return [
        {
            "sha256": file.digest,
            "name": file.name,
            "kind": file.kind,
            "page_count": file.page_count,
            "pages": list(file.pages) if file.pages else None,
        }
        for file in files
    ]


def read_files(forms: Iterable[Json]) -> tuple[Attachment, ...]:
    return tuple(
        Attachment(
            digest=form["sha256"],
            name=form["name"],
            kind=form["kind"],
            page_count=form["page_count"],
            pages=tuple(form["pages"]) if form["pages"] else None,
        )
        for form in forms
    )


def write_question(question: Message) -> Json:
    return {"text": question.text, "files": write_files(question.attachments)}


def read_question(form: Json) -> Message:
    return Message("user", form["text"], read_files(form["files"]))


def read_settings(form: Json) -> ChatOptions:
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


def write_reply(reply: Reply, with_tokens: bool = False) -> Json:
    """One that is still being written is stored as stopped, which it would be after a crash."""
    done = reply.done or reply.as_stopped()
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
    }
    if with_tokens:
        form["tokens"] = [
            [start, *map(_write_token, (token, *token.alternatives))]
            for start, token in reply.tokens
        ]
    return form


def read_reply(form: Json) -> Reply:
    reply = Reply(
        model=form["model"],
        streamed=form["text"],
        tokens=[(start, _read_token(*tokens)) for start, *tokens in form.get("tokens", [])],
        prompt_tokens=form["prompt_tokens"],
        pages=tuple(PageUsed(p["file"], p["page"], p["time_s"]) for p in form["pages"]),
        notes=list(form["notes"]),
    )
    if form["error"] is None:
        usage = Usage(form["prompt_tokens"], form["completion_tokens"])
        timings = Timings(form["first_token_s"], form["tokens_per_s"])
        reply.done = Done(form["finish_reason"], usage, timings)
    else:
        reply.error = VlmDemoError(form["error"])
    return reply


def _write_token(token: Token) -> list[Any]:
    return [token.id, token.data.hex(), round(max(_IMPOSSIBLE, token.logprob), 5)]


def _read_token(form: list[Any], *alternatives: list[Any]) -> Token:
    number, data, logprob = form
    return Token(number, bytes.fromhex(data), logprob, tuple(map(_read_token, alternatives)))


def write_run(run: ReasonRun) -> Json:
    return {
        "origin": run.origin,
        "question": write_question(run.question),
        "direct": write_reply(run.direct),
        "chains": [
            {
                "steps": [{"title": s.title, "content": s.content} for s in draft.chain.steps],
                "answer": draft.chain.answer,
                "opening": draft.opening,
                "reply": draft.reply and write_reply(draft.reply),
            }
            for draft in run.drafts
        ],
        "summary": run.summary and write_reply(run.summary),
    }


def read_run(form: Json) -> ReasonRun:
    drafts = [
        Draft(
            chain=Chain(tuple(Step(s["title"], s["content"]) for s in c["steps"]), c["answer"]),
            reply=c["reply"] and read_reply(c["reply"]),
            opening=c["opening"],
        )
        for c in form["chains"]
    ]
    return ReasonRun(
        question=read_question(form["question"]),
        direct=read_reply(form["direct"]),
        drafts=drafts,
        summary=form["summary"] and read_reply(form["summary"]),
        origin=form["origin"],
    )
