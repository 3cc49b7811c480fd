"""The settings that a visitor can change, read back as ChatOptions."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.options import DETAILS, ChatOptions, Sampling
from vlm_demo.runtime import Runtime


class SettingsPanel:
    def __init__(self, runtime: Runtime, offers_pictures_only: bool = True) -> None:
        settings = runtime.settings
        detail = settings.detail or ("high" if runtime.pool.hardware.is_gpu else "medium")
        self._detail = gr.Radio(
            list(DETAILS), value=detail, label="Detail", info="Higher reads smaller print, slower."
        )
        self._pictures_only = gr.Checkbox(
            settings.pictures_only,
            label="Pictures only",
            info="Leave out a PDF's text layer.",
            visible=offers_pictures_only,
        )
        self._system = gr.Textbox(settings.system, label="System prompt", lines=2)
        self._temperature = gr.Slider(
            0,
            2,
            settings.temperature,
            step=0.05,
            label="Temperature",
            info="0 always takes the likeliest word.",
        )
        self._top_p = gr.Slider(0, 1, settings.top_p, step=0.01, label="Top-p")
        self._length = gr.Number(settings.max_tokens, label="Length", info="At most, in tokens.")
        self._seed = gr.Textbox(
            "" if settings.seed is None else str(settings.seed),
            label="Seed",
            placeholder="Random",
            max_lines=1,
        )
        self.components = {
            self._detail,
            self._pictures_only,
            self._system,
            self._temperature,
            self._top_p,
            self._length,
            self._seed,
        }

    def read(self, values: Mapping[Any, Any]) -> ChatOptions:
        seed = (values[self._seed] or "").strip()
        try:
            seed_number = int(seed) if seed else None
        except ValueError as error:
            raise InputError("The seed must be a whole number, or empty.") from error
        sampling = Sampling(
            int(values[self._length] or 0),
            values[self._temperature] or 0.0,
            values[self._top_p] or 0.0,
            seed_number,
        )
        return ChatOptions(
            sampling, values[self._detail], values[self._system] or "", values[self._pictures_only]
        )

    def showing(self, options: ChatOptions) -> dict:
        """The values that put the panel back as it was for an earlier answer."""
        sampling = options.sampling
        return {
            self._detail: options.detail or self._detail.value,
            self._pictures_only: options.pictures_only,
            self._system: options.system,
            self._temperature: sampling.temperature,
            self._top_p: sampling.top_p,
            self._length: sampling.max_tokens,
            self._seed: "" if sampling.seed is None else str(sampling.seed),
        }
