"""Whether a visitor's work is saved."""

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.tasks.saving.keeper import Keeper, open_keeper
from vlm_demo.ui.identity import BROWSER_COOKIE

_NO_COOKIE = "This browser refuses the cookie by which your work would be found again."


class Saving:
    def __init__(self, runtime: Runtime) -> None:
        self.keeper, self._reason = open_keeper(runtime.settings, runtime.files.store)

    def for_visitor(self, request: gr.Request) -> tuple[Keeper | None, str]:
        """The keeper, or else the reason why there is none."""
        if self.keeper and not (request.username or request.cookies.get(BROWSER_COOKIE)):
            return None, _NO_COOKIE
        return self.keeper, self._reason
