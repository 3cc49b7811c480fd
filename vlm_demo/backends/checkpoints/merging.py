"""Puts a LoRA into a loaded model: merged into each layer where rounding keeps it, else beside it.

peft does the arithmetic, a layer at a time: the sum is then made in float32 and rounded once,
without the whole model ever being held in float32.
"""

import copy
import math
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from peft.utils import get_peft_model_state_dict
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from vlm_demo.backends.checkpoints import adapters, layout, unmerged
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.local.machine.devices import discard
from vlm_demo.backends.original_llava.recipe import RENAMED
from vlm_demo.backends.progress import Progress
from vlm_demo.core.errors import UnusableModelError

_LORA_PART = re.compile(r"(.+)\.(lora_(?:[AB]\.\w+|embedding_[AB]|magnitude_vector))")
# transformers has moved the parts of Qwen2-VL and LLaVA; the LLaVA authors have their own names.
_MOVED = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head.": "lm_head.",
    **RENAMED,
    "": "model.",
}
_PLAIN_LAYERS = (nn.Linear, nn.Embedding, nn.Conv2d, nn.Conv3d)
_SWITCHES = ("use_dora", "use_rslora", "lora_bias")
_REPEATED_STARTS = ("pissa", "olora")  # they take a part out of the base's weights, at each load
_MOST_LOST = 0.1  # to rounding, as a share of the change to one layer
_RIGHT_BASE = "use it with the model that it was trained on"


def apply_adapter(
    model: Any, adapter: Snapshot, progress: Progress, merge: bool = True
) -> tuple[str, ...]:
    """Uses every tensor of the adapter, or refuses it. Gives notes for the user."""
    with torch.no_grad():
        return _Merger(model, adapter, progress, merge).run()


class _Lora(NamedTuple):
    saved_as: str  # the layer's name in training, to which rank and alpha patterns refer
    parts: dict[str, Tensor]


def _name_among(known: Container[str], name: str) -> str:
    moved = (new + name.removeprefix(old) for old, new in _MOVED.items() if name.startswith(old))
    names = (n.replace(".vision_tower.vision_model.", ".vision_tower.") for n in (name, *moved))
    return next((candidate for candidate in names if candidate in known), "")


def _highest_added_token(folder: Path) -> int:
    """Of the tokenizer saved in a folder; -1 if there is none."""
    tokenizer = layout.optional_json(folder / "tokenizer.json")
    ids = [token["id"] for token in tokenizer.get("added_tokens", ())]
    return max([-1, *ids, *layout.optional_json(folder / "added_tokens.json").values()])


class _Merger:
    def __init__(self, model: Any, adapter: Snapshot, progress: Progress, merge: bool) -> None:
        self._model, self._adapter, self._progress = model, adapter, progress
        self._config = adapters.read_config(adapter.folder)
        self._table, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._most_lost = _MOST_LOST if merge else 0

    def run(self) -> tuple[str, ...]:
        whole, layers = self._place()
        base_table = self._table.weight
        # An original-layout LLaVA's placeholders have rows that its training never saw.
        if len(base_table) > len(self._head.weight):
            self._table.weight = nn.Parameter(base_table[: len(self._head.weight)])
        for name, tensor in whole.items():
            self._replace(name, tensor)
        self._count_rows()
        changed = bool(whole)
        for done, (name, lora) in enumerate(layers.items()):
            self._progress.check()
            share = done / len(layers)
            self._progress.report(f"Applying the adapter of {self._progress.name}: {share:.0%}")
            changed |= self._apply(name, lora)
        self._restore_rows(base_table)
        name = self._progress.name
        note = f"The adapter of {name} changes nothing; it was saved before any training."
        return () if changed else (note,)

    def _place(self) -> tuple[dict[str, Tensor], dict[str, _Lora]]:
        """What was trained in full, and each layer's LoRA, by the names in the model at hand."""
        known = dict(self._model.named_parameters(remove_duplicate=False))
        whole, layers, unused = {}, dict[str, _Lora](), []
        for name, tensor in adapters.read_tensors(self._adapter).items():
            lora = _LORA_PART.fullmatch(name)
            target = _name_among(known, f"{lora[1]}.weight" if lora else name)
            layer = target.removesuffix(".weight")
            if target and lora and layers.setdefault(layer, _Lora(lora[1], {})).saved_as == lora[1]:
                layers[layer].parts[lora[2]] = tensor
            elif target and not lora and target not in whole:
                whole[target] = tensor
            else:
                unused.append(name)
        if unused:
            raise self._misfit(
                f"{len(unused)} of its tensors would go unused, such as {min(unused)}"
            )
        if not layers:
            raise self._misfit("it holds no LoRA tensors", "save it again with peft")
        return whole, layers

    def _replace(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        layer, old = self._model.get_submodule(owner), self._model.get_parameter(name)
        if type(old) is not nn.Parameter or not old.is_floating_point():
            raise self._misfit(f"it replaces {name}, which is quantised", "load it unquantised")
        first = int(layer in (self._table, self._head))  # new tokens change the number of rows
        if tensor.shape[first:] != old.shape[first:]:
            raise self._wrong_shape(name, tensor, old)
        tensor = tensor.to(old.device, old.dtype, copy=True)
        self._check_finite(name, tensor)
        self._set(layer, attribute, tensor)

    def _apply(self, name: str, lora: _Lora) -> bool:
        """Whether it changes the layer."""
        layer: Any = self._model.get_submodule(name)
        if type(layer) not in _PLAIN_LAYERS:
            if not isinstance(layer, nn.Linear):
                kind = type(layer).__name__
                raise self._misfit(f"{name} is a {kind}", adapters.MERGE_IT_YOURSELF)
            self._model.set_submodule(name, self._wrap(layer, lora)[0])  # it is quantised
            return True
        wrapped, start = self._wrap(copy.deepcopy(layer).float(), lora)
        wrapped.merge()
        exact = dict(wrapped.get_base_layer().named_parameters())
        rounded = {part: tensor.to(layer.weight.dtype) for part, tensor in exact.items()}
        for tensor in rounded.values():
            self._check_finite(name, tensor)
        change = math.hypot(*(torch.dist(exact[p], getattr(layer, p)).item() for p in exact))
        lost = math.hypot(*(torch.dist(exact[p], rounded[p]).item() for p in exact))
        if not change:
            return False
        # An embedding's rows are its output, so they are rounded just the same if kept apart.
        if lost < self._most_lost * change or isinstance(layer, nn.Embedding):
            for part, tensor in rounded.items():
                self._set(layer, part, tensor)
        elif start:
            self._model.set_submodule(name, unmerged.beside(layer, wrapped, start))
        else:
            self._model.set_submodule(name, self._wrap(layer, lora)[0])
        return True

    def _wrap(self, layer: nn.Module, lora: _Lora) -> tuple[Any, unmerged.Factors | None]:
        """peft's layer and, for a linear one, the LoRA from which its training started."""
        holder: Any = nn.ModuleDict({"layer": layer})
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # peft picks its wrapper by these
            setattr(holder, flag, getattr(self._model, flag, False))
        inject_adapter_in_model(self._layer_config(lora.saved_as), holder)
        wanted = get_peft_model_state_dict(holder, save_embedding_layers=False)
        saved = {f"layer.{part}": tensor for part, tensor in lora.parts.items()}
        for key in sorted(wanted.keys() | saved.keys()):
            name = lora.saved_as + key.removeprefix("layer")
            if key not in saved or key not in wanted:
                fault = f"{name} would go unused" if key in saved else f"it lacks {name}"
                raise self._misfit(fault, "check that its config and its weights belong together")
            if saved[key].shape != wanted[key].shape:
                raise self._wrong_shape(name, saved[key], wanted[key])
        start = unmerged.factors_of(holder["layer"]) if isinstance(layer, nn.Linear) else None
        set_peft_model_state_dict(holder, saved)
        return holder["layer"].eval(), start

    def _layer_config(self, saved_as: str) -> LoraConfig:
        def for_layer(key: str, exceptions: str) -> Any:
            pattern = self._config.get(exceptions) or {}
            usual = self._config.get(key, getattr(LoraConfig, key))
            return pattern.get(get_pattern_key(list(pattern), saved_as), usual)

        start: Any = str(self._config.get("init_lora_weights")).lower()
        switches: dict[str, Any] = {name: bool(self._config.get(name)) for name in _SWITCHES}
        return LoraConfig(
            target_modules=["layer"],
            r=for_layer("r", "rank_pattern"),
            lora_alpha=for_layer("lora_alpha", "alpha_pattern"),
            init_lora_weights=start if start.startswith(_REPEATED_STARTS) else True,
            **switches,
        )

    def _check_finite(self, name: str, tensor: Tensor) -> None:
        if not tensor.isfinite().all():
            problem = f"it makes {name} infinite or NaN"
            raise self._misfit(problem, "try another of its checkpoints, or --dtype float32")

    def _set(self, layer: nn.Module, attribute: str, tensor: Tensor) -> None:
        """Never in place: a head that is tied to the embeddings was trained apart from them."""
        old = getattr(layer, attribute)
        setattr(layer, attribute, nn.Parameter(tensor, requires_grad=False))
        if layer not in (self._table, self._head):
            discard(old)

    def _count_rows(self) -> None:
        self._table.num_embeddings = len(self._table.weight)
        self._head.out_features = len(self._head.weight)
        self._model.config.get_text_config().vocab_size = len(self._head.weight)

    def _restore_rows(self, base_table: Tensor) -> None:
        table = self._table.weight
        if table.data_ptr() == base_table.data_ptr():
            self._table.weight = base_table
        elif len(table) < len(base_table):
            self._table.weight = nn.Parameter(torch.cat([table, base_table[len(table) :]]))
        self._count_rows()
        tokens = _highest_added_token(self._adapter.folder) + 1
        if (needed := max(tokens, len(self._head.weight))) > (rows := len(self._table.weight)):
            raise self._misfit(
                f"it has {needed:,} tokens, and embeddings for only {rows:,}",
                f"{_RIGHT_BASE}, or save it with save_embedding_layers=True",
            )

    def _wrong_shape(self, name: str, saved: Tensor, wanted: Tensor) -> UnusableModelError:
        found, needed = (" × ".join(map(str, tensor.shape)) for tensor in (saved, wanted))
        return self._misfit(f"{name} is {found}, where {needed} is needed")

    def _misfit(self, problem: str, advice: str = _RIGHT_BASE) -> UnusableModelError:
        base = self._config.get("base_model_name_or_path")
        if advice == _RIGHT_BASE and base:
            advice += f" ({base!s:.300})"
        return UnusableModelError(
            f"The adapter {self._adapter.title} cannot be applied to"
            f" {self._progress.name}: {problem}; {advice}."
        )
