"""The model dropdown, and the card that says what choosing a model means on this machine."""

import gradio as gr

from vlm_demo.backends.contract import ModelStatus
from vlm_demo.runtime import Runtime
from vlm_demo.ui.widgets.controls import QUIETLY, html_area, notes_html, phrases_html
from vlm_demo.ui.widgets.markdown import plain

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
        return [
            (_joined(name, _cost(status), _fit(status)), name) for name, status in statuses.items()
        ]

    def _card(self, name: str) -> str:
        pool = self._runtime.pool
        status = pool.status(name)
        entry, dot = status.entry, "on" if status.loaded else ""
        if status.engine == "server":
            cost = f"served as {entry.source}" if entry.source != name else ""
            state = plain(
                f"Runs on the server at {status.device}, which gets your questions and files"
            )
            notes = list(status.notes)
        else:
            cost, (dot, state) = _cost(status), self._local_state(status)
            notes = [*self._advice(name, status), *pool.hardware.notes, *status.notes]
        about = _joined(
            entry.family, "with a LoRA adapter" * bool(entry.adapter), entry.licence, cost
        )
        lines = [
            f"<p>{plain(entry.good_at)}</p>" if entry.good_at else "",
            f'<p class="hint">{phrases_html(about)}</p>' if about else "",
            f'<p class="hint state"><span class="dot {dot}"></span>{state}</p>',
        ]
        return "".join(lines) + notes_html(list(dict.fromkeys(notes)))

    def _local_state(self, status: ModelStatus) -> tuple[str, str]:
        """The dot's class, and the HTML beside it."""
        attention = _ATTENTION.get(status.attention, status.attention)
        how = _joined(self._runtime.pool.hardware.title, status.dtype, f"{attention} attention")
        if status.loaded:
            return "on", phrases_html(f"Loaded on {how}")
        if status.fits is False:
            return "failed", "Too big for this machine"
        if status.failed:
            return "failed", "Did not load. Its next use tries again."
        return "", phrases_html(f"Will load on {how}")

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
    return "on disk" if status.downloaded else f"{size:.1f} GB download" if size else ""


def _fit(status: ModelStatus) -> str:
    if status.failed and status.fits and not status.loaded:
        return "did not load"
    return {True: "fits", False: "too big", None: ""}[status.fits]


def _joined(*phrases: str | None) -> str:
    return " · ".join(filter(None, phrases))
