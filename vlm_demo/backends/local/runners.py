"""A loaded model with the engine that answers for it, and the choice between the two engines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vlm_demo.backends.checkpoints.checkpoint import Checkpoint
from vlm_demo.backends.checkpoints.loading import Loaded, release_memory
from vlm_demo.backends.contract import EngineKind
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.caches import Caches
from vlm_demo.backends.local.conversions import Conversions
from vlm_demo.backends.local.engine.compiled import CompiledDecoder
from vlm_demo.backends.local.engine.decoder import EagerDecoder, missing_part
from vlm_demo.backends.local.engine.kernels import Kernels, choose_kernels
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.engine.tower import prepare_tower
from vlm_demo.backends.local.jobs import Runner
from vlm_demo.backends.local.load_planning import Setup
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import SDPA, Choice, fall_back
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.local.probe import Probe
from vlm_demo.backends.local.reference import OneAtATime
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.errors import first_line
from vlm_demo.core.settings import QuantizeName, Settings

NO_REUSE = "Each follow-up reads everything again"

# What `generate` would act on and the engine does not, each with the value that turns it off.
_GENERATION_SETTINGS = {
    **dict.fromkeys(["guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "remove_invalid_values", "token_healing"], 0),
    **dict.fromkeys(["sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}


@dataclass(frozen=True)
class Hosted:
    runner: Runner
    engine: EngineKind
    device: str
    attention: Choice
    notes: tuple[str, ...]
    quantize: QuantizeName

    @property
    def reads_ahead(self) -> bool:
        """The reference cannot set a reading aside for a real request."""
        return self.engine == "fast" and self.runner.caches.budget > 0


def suited_to(name: str, family: Family, setup: Setup) -> Setup:
    """As far as can be told without the weights."""
    if setup.engine.value == "fast" and (obstacle := _config_obstacle(family)):
        engine = fall_back(name, f"does not support {obstacle}", setup.hardware, setup.quantize)
        return replace(setup, engine=engine)
    return setup


def host(
    checkpoint: Checkpoint,
    load: Callable[[], Loaded],
    setup: Setup,
    placement: Placement,
    settings: Settings,
    progress: Progress,
) -> Hosted:
    """The quickest engine that is planned and proves itself; the reference is the last resort."""
    weights, hardware, engine = _Weights(load), setup.hardware, setup.engine
    kernels = choose_kernels(hardware, weights.model().dtype, may_round=setup.quantize == "auto")
    machine = hardware.title, weights.whole().device, torch.backends.cpu.get_cpu_capability()
    attention, graphs = weights.whole().attention.value, placement.batch > 0
    facts = *machine, setup.dtype.value, attention, kernels, graphs
    probe = Probe(checkpoint, facts, settings, progress)
    if engine.value == "fast":
        if isinstance(fast := _prove_fast(weights, setup, kernels, placement, probe), Hosted):
            return fast
        engine = fall_back(progress.name, fast, hardware, setup.quantize)
    loaded = weights.whole()
    uses_sdpa = loaded.attention.value == SDPA
    if uses_sdpa and devices.lacks_grouped_attention(hardware, setup.dtype.value):
        devices.ungroup_attention(loaded.model)
    notes = (*loaded.notes, *engine.notes)
    runner = _prove_reuse(loaded.model, probe) if placement.cache else OneAtATime(loaded.model)
    if isinstance(runner, str):
        notes += (f"{NO_REUSE}: this model's cache {runner}.",)
        runner = OneAtATime(loaded.model)
    else:
        runner.caches = Caches(placement.cache)
    quantize = setup.quantize_at_load
    return Hosted(runner, "reference", loaded.device, loaded.attention, notes, quantize)


class _Weights:
    """An engine takes the model apart, so whoever comes after it needs another load."""

    def __init__(self, load: Callable[[], Loaded]) -> None:
        self._load = load
        self._loaded: Loaded | None = load()

    def whole(self) -> Loaded:
        if self._loaded is None:
            release_memory()
            self._loaded = self._load()
        return self._loaded

    def model(self) -> Any:
        return self.whole().model

    def take(self) -> Any:
        model, self._loaded = self.model(), None
        return model


def _prove_fast(
    weights: _Weights, setup: Setup, kernels: Kernels, placement: Placement, probe: Probe
) -> Hosted | str:
    """The engine, or why it cannot serve."""
    checkpoint, data_dir = probe.checkpoint, probe.settings.data_dir
    conversions = Conversions.of(checkpoint.snapshot, data_dir, probe.version, probe.progress)

    @torch.inference_mode()
    def start(rounds: bool) -> Scheduler:
        model = weights.take()
        prepare_tower(model, checkpoint.family, kernels, conversions if rounds else None)
        decoder = CompiledDecoder(model, conversions) if rounds else EagerDecoder(model, kernels)
        return Scheduler(model, decoder, placement.key_values, placement.batch)

    def hosted(quantize: QuantizeName, *notes: str) -> Hosted:
        loaded, runner = weights.whole(), start(quantize == "int8")
        runner.caches = Caches(placement.cache)
        release_memory()
        notes = (*loaded.notes, *notes)
        return Hosted(runner, "fast", loaded.device, loaded.attention, notes, quantize)

    if obstacle := _model_obstacle(weights.model()):
        return f"does not support {obstacle}"
    # Unrounded first, since the tolerance for 8 bits could hide a layer that we get wrong.
    if (fault := probe.run("fast", weights.model, partial(start, False))) or not setup.rounds:
        return fault or hosted("none")
    try:
        if not (fault := probe.run("8-bit", weights.model, partial(start, True), "int8")):
            return hosted("int8")
    except Abandoned:
        raise
    except Exception as error:  # with the probe off, or on an earlier verdict
        fault = f"could not start ({first_line(error)})"
    conversions.delete()
    if setup.quantize != "auto":
        return fault
    return hosted("none", f"Using {setup.dtype.value}: the 8-bit engine {fault}.")


def _prove_reuse(model: Any, probe: Probe) -> OneAtATime | str:
    """The engine, or why it cannot use caches. A generic model may keep state in unknown ways."""
    family = probe.checkpoint.family
    if model.config.is_encoder_decoder:
        return "does not hold the prompt"
    if family.looks_ahead:
        return "depends on the rest of the prompt"
    if _rotary_has(family, "long_factor"):
        return "depends on the prompt's length"
    if family.tuned or not probe.run("reference", lambda: model, partial(OneAtATime, model)):
        return OneAtATime(model)
    wary = partial(OneAtATime, model, adds_pictures=False)
    return probe.run("reference", lambda: model, wary, manner="all pictures at once") or wary()


def _config_obstacle(family: Family) -> str:
    """Mostly what shows only in a prompt far longer than the probe's."""
    if not family.encodes_views:
        return "a model that cannot read its pictures one by one"
    if family.looks_ahead:
        return "attention that looks ahead"
    text = family.config.get_text_config()
    if _rotary_has(family, "long_factor") or _rotary_has(family, "llama_4_scaling_beta"):
        return "attention that changes with the prompt's length"
    window = getattr(text, "sliding_window", None)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention"])
    if "sliding_attention" in kinds and window and window < family.context_tokens:
        return f"a sliding window of {window:,} tokens"
    others = sorted(kinds - {"full_attention", "sliding_attention"})
    return f"{others[0].replace('_', ' ')} layers" if others else ""


def _rotary_has(family: Family, setting: str) -> bool:
    """Whether a setting for long prompts acts within the context. Dynamic scaling never does."""
    own = getattr(family.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [each for each in own.values() if isinstance(each, dict)]
    return any(
        each.get(setting)
        and each.get("original_max_position_embeddings", 0) < family.context_tokens
        for each in (own, *by_layer_type)
    )


def _model_obstacle(model: Any) -> str:
    """What forced tokens cannot show, or leaves no engine to probe."""
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "a model spread over several devices"
    for name, off in _GENERATION_SETTINGS.items():
        if getattr(model.generation_config, name, None) not in (None, off, []):
            return f"{name} in a generation config"
    return missing_part(model)
