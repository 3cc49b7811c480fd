"""The model dropdown, and the card that says what choosing a model means on this machine."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import gradio as gr

from vlm_demo.backends.checkpoints.hub import is_hub_id
from vlm_demo.backends.contract import ModelStatus
from vlm_demo.backends.families import traits_named
from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.local.machine.placement import size_text
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.runtime import Runtime
from vlm_demo.ui.gradio_internals import current_request
from vlm_demo.ui.identity import is_forwarded
from vlm_demo.ui.widgets.controls import QUIETLY, html_area, notes_html, notice_html, phrases_html
from vlm_demo.ui.widgets.markdown import plain

_THIS_MACHINE = re.compile(r"(\w+://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_ATTENTION = {"sdpa": "SDPA", "flash_attention_2": "FlashAttention-2"}


class ModelPicker:
    def __init__(
        self,
        runtime: Runtime,
        elem_id: str,
        label: str = "Model",
        default: str | None = None,
        transcribes: bool = False,
        no_model: str = "",
    ) -> None:
        """`no_model` labels a first choice that reads as "", and is then the usual default."""
        self._runtime, self._transcribes, self._no_model = runtime, transcribes, no_model
        default = default or ("" if no_model else runtime.pool.default_model())
        typing = runtime.settings.takes_typed_models
        self.dropdown = gr.Dropdown(
            value=default, label=label, elem_id=elem_id, **self._listing(typing)
        )
        self.card = html_area(self._card(default), elem_classes="model-card")
        self.dropdown.change(self._describe, self.dropdown, self.card, **QUIETLY)
        if typing:  # so that typing replaces the label
            self.dropdown.focus(None, js="() => { document.activeElement.select?.() }")
        tab = self.dropdown.parent
        while tab and not isinstance(tab, gr.Tab):
            tab = tab.parent
        if tab:  # another tab may have downloaded a model since
            self.refresh_after(tab.select(None, js="() => {}"))

    def read(self, values: Mapping[Any, Any]) -> str:
        return self._name(values[self.dropdown])

    def offers(self, name: str) -> bool:
        """To the visitor whose event this is."""
        return name in self._runtime.offered_models or (is_hub_id(name) and self._may_type())

    def refresh_after(self, event: gr.events.Dependency) -> None:
        """A download or a load changes what the picker should say."""
        listed = event.then(self._relist, None, self.dropdown, **QUIETLY)
        listed.then(self._describe, self.dropdown, self.card, **QUIETLY)

    def choices(self) -> list[tuple[str, str]]:
        runtime = self._runtime
        if runtime.settings.model:
            return [(name, name) for name in runtime.offered_models]
        return [
            # The cost comes last, where a narrow picker cuts: the card repeats it.
            (_joined(status.entry.name, _fit(status), _cost(status)), status.entry.name)
            for status in map(runtime.pool.status, runtime.offered_models)
            # Such a model answers every question with markup, which only Transcribe reads.
            if self._transcribes or status.entry.transcribe_prompt != "doctags"
        ]

    def _listing(self, typing: bool) -> dict[str, Any]:
        return {
            "choices": [(self._no_model, "")] * bool(self._no_model) + self.choices(),
            "info": "Choose one, or type a Hub id and press Enter." if typing else "",
            "allow_custom_value": typing,  # without it, Gradio refuses all but the choices
            "filterable": typing,
        }

    def _relist(self) -> dict:
        return gr.update(**self._listing(self._may_type()))

    def _may_type(self) -> bool:
        settings, request = self._runtime.settings, current_request()
        if not (settings.takes_typed_models and settings.any_model is None and request):
            return settings.takes_typed_models
        # A proxy or a tunnel brings strangers to localhost. Even a silent one shows in the origin.
        headers = dict(request.headers)
        addresses = (headers[name] for name in ("host", "origin") if name in headers)
        return not is_forwarded(headers) and all(map(_THIS_MACHINE.fullmatch, addresses))

    def _name(self, value: object) -> str:
        """People paste a model's address, or edit the label of another."""
        if self._no_model and value in (None, "", self._no_model):
            return ""
        if value in self._runtime.offered_models:
            return str(value)
        if not self._may_type():
            raise InputError("This server runs only the models in its list; choose one of them.")
        name = str(value or "").partition(" ·")[0].strip()[:200]
        if address := re.match(r"(?:https?://)?(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+)", name):
            return address[1]
        if not name:
            raise InputError("Choose a model, or type a Hub id.")
        return name

    def _describe(self, value: object) -> Iterator[str]:
        """A typed model is looked up at once, so that nobody waits for one that cannot run."""
        pool = self._runtime.pool
        try:
            name = self._name(value)
            if name and name not in self._runtime.offered_models:
                yield f'<p class="working" role="status">Looking up {plain(name)}</p>'
                pool.local.check(name)
            yield self._card(name)
        except VlmDemoError as error:
            yield notice_html(str(error))

    def _card(self, name: str) -> str:
        if not name:
            return ""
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
        how = _joined(self._runtime.pool.hardware.title, status.precision, f"{attention} attention")
        if status.loaded:
            return "on", phrases_html(f"Loaded on {how} · {status.engine} engine")
        if status.fits is False:
            return "failed", "Too big for this machine"
        if status.failed:
            return "failed", "Did not load. Its next use tries again."
        first = "" if status.downloaded else "Downloads at its first use. "
        return "", first + phrases_html(f"Will load on {how}")

    def _advice(self, name: str, status: ModelStatus) -> list[str]:
        pool = self._runtime.pool
        if status.fits is False:
            return [
                f"This model needs about {status.memory_gb:.0f} GB of memory, more than is here."
            ]
        chosen_for_us = not self._runtime.settings.model and name == pool.default_model()
        if chosen_for_us and traits_named(status.entry.family).small:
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
    size = size_text(status.entry.download_gb * GB) if status.entry.download_gb else ""
    return f"{size} on disk".strip() if status.downloaded else size and f"{size} download"


def _fit(status: ModelStatus) -> str:
    if status.failed and status.fits and not status.loaded:
        return "did not load"
    return {True: "fits", False: "too big", None: ""}[status.fits]


def _joined(*phrases: str | None) -> str:
    return " · ".join(filter(None, phrases))
