"""`vlm_demo.Chat`."""

import os
from collections.abc import Iterator, Sequence
from typing import Self

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Message
from vlm_demo.core.options import Detail
from vlm_demo.core.settings import DtypeName, load_settings
from vlm_demo.library.arguments import FilePath, Pages, page_range, paths_of
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reply import Answer, Reply


class Chat:
    """A conversation with one model, which loads at the first question.

    Arguments left out come from `VLM_DEMO_<NAME>` variables, then from the defaults. Files are
    read where they lie, so keep them in place for follow-up questions.
    """

    def __init__(
        self,
        model: FilePath | None = None,
        *,
        server: str | None = None,
        device: str | None = None,
        dtype: DtypeName | None = None,
        detail: Detail | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        pictures_only: bool | None = None,
    ) -> None:
        settings = load_settings(
            model=None if model is None else (os.fspath(model),),
            server=server,
            device=device,
            dtype=dtype,
            detail=detail,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            pictures_only=pictures_only,
        )
        self._runtime = Runtime(settings)
        self.clear()

    def ask(
        self,
        question: str,
        files: FilePath | Sequence[FilePath] = (),
        *,
        pages: Pages | None = None,
        password: str | None = None,
    ) -> Answer:
        """Wait for the whole answer. `pages` is a range such as "1,3-5", or page numbers."""
        for _ in self.stream(question, files, pages=pages, password=password):
            pass
        return self._replies[-1].answer()

    def stream(
        self,
        question: str,
        files: FilePath | Sequence[FilePath] = (),
        *,
        pages: Pages | None = None,
        password: str | None = None,
    ) -> Iterator[str]:
        """Yield the answer as it is written. Closing the iterator stops the model."""
        runtime, options = self._runtime, self._runtime.settings.chat_options
        runtime.chat.check(question, options)
        paths, picked = paths_of(files), page_range(pages)
        message, passwords = runtime.files.question(question, paths, picked, password)
        self._passwords |= passwords
        # Taken now, so that a stream which outlasts `clear` adds nothing to the new conversation.
        said, replies = self._messages, self._replies
        messages, reply = [*said, message], Reply(runtime.pool.default_model())
        action = runtime.begin("")
        events = runtime.chat.answer(reply.model, messages, options, self._passwords, action)
        try:
            for event in events:
                shown = len(reply.text)
                reply.apply(event)
                if piece := reply.text[shown:]:
                    yield piece
        except VlmDemoError as error:
            reply.notes.append(str(error))  # for `last_answer`, if some text came first
            raise
        finally:
            action.cancel()
            # A question that failed outright leaves no trace, so the caller can simply ask again.
            if reply.text or reply.done:
                said += [message, Message("assistant", reply.text)] if reply.text else [message]
                replies.append(reply)

    @property
    def last_answer(self) -> Answer | None:
        """The newest answer, for the figures and notes of one that was streamed."""
        return self._replies[-1].answer() if self._replies else None

    def clear(self) -> None:
        """Forget the conversation and keep the model loaded."""
        self._messages: list[Message] = []
        self._replies: list[Reply] = []
        self._passwords: dict[str, str] = {}

    def close(self) -> None:
        """Free the model."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
