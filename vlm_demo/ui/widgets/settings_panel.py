"""The settings that a visitor can change, read back as ChatOptions."""

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.options import DETAILS, ChatOptions, Sampling
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.saving import settings_json
from vlm_demo.ui.widgets.controls import Values

_DETAIL = "Higher reads smaller print, slower."
_PICTURES_ONLY = "Leave out a PDF's text layer."
_TEMPERATURE = "0 always takes the likeliest word."


class SettingsPanel:
    def __init__(
        self, runtime: Runtime, offers_pictures_only: bool = True, offers_auto: bool = False
    ) -> None:
        """The detail "auto" leaves it to the task, as the commands do."""
        given, details = runtime.settings, [*["auto"] * offers_auto, *DETAILS]
        usual = "high" if runtime.pool.hardware.is_gpu else "medium"
        detail = given.detail or ("auto" if offers_auto else usual)
        self._controls = {  # by the names of the saved settings
            "detail": gr.Radio(details, value=detail, label="Detail", info=_DETAIL),
            "pictures_only": gr.Checkbox(
                given.pictures_only,
                label="Pictures only",
                info=_PICTURES_ONLY,
                visible=offers_pictures_only,
            ),
            "system": gr.Textbox(given.system, label="System prompt", lines=2),
            "temperature": gr.Slider(
                0, 2, given.temperature, step=0.05, label="Temperature", info=_TEMPERATURE
            ),
            "top_p": gr.Slider(0, 1, given.top_p, step=0.01, label="Top-p"),
            "max_tokens": gr.Number(given.max_tokens, label="Length", info="At most, in tokens."),
            "seed": gr.Textbox(_typed(given.seed), label="Seed", placeholder="Random", max_lines=1),
        }
        self.components = set(self._controls.values())

    def read(self, values: Values) -> ChatOptions:
        """A field that has been emptied holds None."""
        got = {name: values[control] for name, control in self._controls.items()}
        try:
            seed = int(got["seed"]) if (got["seed"] or "").strip() else None
        except ValueError as error:
            raise InputError("The seed must be a whole number, or empty.") from error
        length, temperature = int(got["max_tokens"] or 0), got["temperature"] or 0.0
        sampling = Sampling(length, temperature, got["top_p"] or 0.0, seed)
        detail = None if got["detail"] == "auto" else got["detail"]
        return ChatOptions(sampling, detail, got["system"] or "", got["pictures_only"])

    def showing(self, options: ChatOptions) -> dict:
        """The values that put the panel back as it was for an earlier answer."""
        shown = settings_json(options) | {"seed": _typed(options.sampling.seed)}
        shown["detail"] = options.detail or self._controls["detail"].value
        return {control: shown[name] for name, control in self._controls.items()}


def _typed(seed: int | None) -> str:
    return "" if seed is None else str(seed)
