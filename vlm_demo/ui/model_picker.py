"""The model dropdown, and the card that says what choosing a model means on this machine."""

import gradio as gr

from vlm_demo.backends.pool import ModelStatus
from vlm_demo.runtime import Runtime
from vlm_demo.ui.answer_view import notes_html
from vlm_demo.ui.controls import QUIETLY, html_area
from vlm_demo.ui.markdown import plain

_ATTENTION = {"sdpa": "SDPA", "flash_attention_2": "FlashAttention-2"}


class ModelPicker:
    def __init__(
        self, runtime: Runtime, elem_id: str, label: str = "Model", default: str | None = None
    ) -> None:
        self._runtime = runtime
        default = default or runtime.pool.default_model()
        self.dropdown = gr.Dropdown(
            self.choices(), value=default, label=label, filterable=False, elem_id=elem_id
        )
        self.card = html_area(self._card(default), elem_classes="model-card")
        self.dropdown.change(self._card, self.dropdown, self.card, **QUIETLY)

    def refresh_after(self, event: gr.events.Dependency) -> None:
        """A download or a load changes what the picker should say."""
        event.then(self._refresh, self.dropdown, [self.dropdown, self.card], **QUIETLY)

    def _refresh(self, name: str) -> tuple[dict, str]:
        return gr.update(choices=self.choices()), self._card(name)

    def choices(self) -> list[tuple[str, str]]:
        statuses = {name: self._runtime.pool.status(name) for name in self._runtime.offered_models}
        if self._runtime.settings.model:
            return [(name, name) for name in statuses]
        return [(f"{name} · {_cost(status)}", name) for name, status in statuses.items()]

    def _card(self, name: str) -> str:
        pool = self._runtime.pool
        status = pool.status(name)
        entry, on_server = status.entry, status.engine == "server"
        if on_server:
            cost = f"served as {entry.source}" if entry.source != name else ""
            running = f"Runs on the server at {status.device}, which gets your questions and files"
            notes = list(status.notes)
        else:
            cost, attention = _cost(status), _ATTENTION.get(status.attention, status.attention)
            state = "Loaded on" if status.loaded else "Will load on"
            running = f"{state} {pool.hardware.title} · {status.dtype} · {attention} attention"
            notes = [*self._advice(name, status), *pool.hardware.notes, *status.notes]
        about = " · ".join(filter(None, [entry.family, entry.licence, cost]))
        lines = [
            f"<p>{plain(entry.good_at)}</p>" if entry.good_at else "",
            f'<p class="hint">{plain(about)}</p>' if about else "",
            f'<p class="hint"><span class="dot{" on" if status.loaded else ""}"></span>'
            f"{plain(running)}</p>",
        ]
        return "".join(lines) + notes_html(list(dict.fromkeys(notes)))

    def _advice(self, name: str, status: ModelStatus) -> list[str]:
        pool = self._runtime.pool
        if status.fits is False:
            return [
                f"This model needs about {status.memory_gb:.0f} GB of memory, more than is here."
            ]
        chosen_for_us = not self._runtime.settings.model and name == pool.default_model()
        if chosen_for_us and status.entry.family == "SmolVLM":
            return [
                "This is a small model, chosen for this hardware."
                " Qwen2-VL and LLaVA answer better, but want a CUDA GPU."
            ]
        if not pool.hardware.is_gpu and (status.entry.billion_parameters or 0) > 1.5:
            return ["With no GPU, a model of this size will be very slow."]
        return []


def _cost(status: ModelStatus) -> str:
    if status.engine == "server":
        return "on a server"
    size = status.entry.download_gb
    download = "on disk" if status.downloaded else f"{size:.1f} GB download" if size else ""
    fit = {True: "fits", False: "too big", None: ""}[status.fits]
    return " · ".join(filter(None, [download, fit]))
