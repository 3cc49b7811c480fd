"""The request for one page, fitted to the model's context."""

from dataclasses import dataclass, replace

from vlm_demo.backends.contract import Backend, Picture, PromptTurn, Request
from vlm_demo.core.errors import TooLongError
from vlm_demo.core.options import DETAILS, Sampling
from vlm_demo.documents import anchor
from vlm_demo.tasks.transcribe.prompts import UPRIGHT_HEADER, Recipe, plain_prompt
from vlm_demo.tasks.transcribe.result import TranscribeOptions
from vlm_demo.tasks.transcribe.source import SourcePage

_LEAST_ANCHOR = 300  # characters


@dataclass(frozen=True)
class Asker:
    backend: Backend
    recipe: Recipe
    options: TranscribeOptions
    token_limit: int  # the operator's

    def request(
        self, page: SourcePage, sampling: Sampling, turn: int = 0, helped: bool = False
    ) -> Request:
        """`helped` spares the model the header. The length in `sampling` is not used."""
        wanted = min(self.options.max_tokens or self.recipe.max_tokens, self.token_limit)
        context = self.backend.spec.context_tokens
        picture = Picture(page.picture(self.recipe.longest_side, turn), f"page {page.number}")
        budget = anchor.BUDGET
        while True:
            request = self._with_anchor(self._anchor(page, budget), picture, helped)
            room = context - self.backend.prepare(request).prompt_tokens
            if room >= min(wanted, context // 2) or budget < _LEAST_ANCHOR:
                break
            budget //= 2
        if room < 1:
            raise TooLongError(
                f"The page does not fit in {self.backend.spec.name}'s context of {context:,}"
                " tokens; use a lower detail."
            )
        return replace(request, sampling=replace(sampling, max_tokens=min(wanted, room)))

    def _anchor(self, page: SourcePage, budget: int) -> str:
        if not self.recipe.anchored:
            return ""
        placed = page.placed
        if self.options.chat_options.pictures_only:
            placed = replace(placed, runs=())
        return anchor.anchor_text(placed, budget) if placed.runs or self.recipe.trained else ""

    def _with_anchor(self, anchor_text: str, picture: Picture, helped: bool) -> Request:
        chat = self.options.chat_options
        prompt = plain_prompt(anchor_text) if helped else self.recipe.prompt(anchor_text)
        system = [PromptTurn("system", (chat.system,))] if chat.system else []
        # olmOCR was trained with the text first, on pictures that nothing scaled again.
        if self.recipe.trained:
            return Request(
                (*system, PromptTurn("user", (prompt, picture))), chat.detail or DETAILS[-1]
            )
        return Request(
            (*system, PromptTurn("user", (picture, prompt))),
            chat.detail or self.backend.spec.default_detail,
            answer_prefix=UPRIGHT_HEADER if helped and self.backend.spec.continues else "",
        )
