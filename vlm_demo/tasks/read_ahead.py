"""Reading files into a model's caches before their question has been typed."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Framing
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.streams import Action

_ANY_QUESTION = "?"  # pictures come first in a prompt, so all before this is shared


class Upcoming(NamedTuple):
    model: str
    options: ChatOptions
    earlier: Sequence[Message] = ()


@dataclass(frozen=True)
class ReadAhead:
    chat: ChatTask
    is_downloaded: Callable[[str], bool]

    def start(
        self,
        upcoming: Sequence[Upcoming],
        attachments: tuple[Attachment, ...],
        passwords: Mapping[str, str],
        action: Action,
    ) -> threading.Thread:
        """Returns at once. Nothing is downloaded, and any real request goes first."""
        question = Message("user", _ANY_QUESTION, attachments)
        framing, chat = Framing(background=True), self.chat

        def read_all() -> None:
            for model, options, earlier in upcoming:
                with suppress(VlmDemoError):  # the real question will meet it again, and say so
                    if self.is_downloaded(model) and chat.backend_for(model).spec.engine == "fast":
                        messages = [*earlier, question]
                        list(chat.answer(model, messages, options, passwords, action, framing))

        thread = threading.Thread(target=read_all, name="vlm-demo-read-ahead", daemon=True)
        thread.start()
        return thread
