"""Which models `auto` trusts with a page. Reads only what is already on disk."""

from contextlib import suppress

from vlm_demo.backends.checkpoints import downloads, layout
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import VlmDemoError

ADVICE = "olmOCR, Qwen2.5-VL and Qwen3-VL suit transcription"

_FAMILIES = {
    "qwen2_vl": "Qwen2-VL",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "idefics3": "SmolVLM",
    "smolvlm": "SmolVLM",
}
_FIT = ("Qwen2.5-VL", "Qwen3-VL")
# Said of the family, since nobody has measured the operator's own fine-tune.
_WEAKNESSES = {
    "SmolVLM": "is a SmolVLM, a family that drops tables",
    "LLaVA": "is a LLaVA, a family that misreads small print and repeats itself",
    "Qwen2-VL": "is a Qwen2-VL, a family that scores under half of Qwen2.5-VL on olmOCR-bench",
}


def weakness(entry: ModelEntry) -> str | None:
    """Why the model is unfit, to follow its name, or None if it is fit."""
    if entry.transcribe_prompt:
        return None
    family = entry.family if entry.server else _family_on_disk(entry) or entry.family
    if family in _FIT:
        return None
    known = (why for start, why in _WEAKNESSES.items() if family.startswith(start))
    return next(known, "is not known to transcribe well")


def _family_on_disk(entry: ModelEntry) -> str:
    with suppress(VlmDemoError):
        if snapshot := downloads.find_on_disk(entry):
            model_type = str(layout.read_json(snapshot.folder / layout.CONFIG).get("model_type"))
            return "LLaVA" if model_type.startswith("llava") else _FAMILIES.get(model_type, "")
    return ""
