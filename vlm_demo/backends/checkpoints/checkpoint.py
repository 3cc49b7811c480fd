"""Opens a checkpoint's config and processor: enough to prepare requests, with no weights."""

import logging
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor
from transformers.quantizers import AutoHfQuantizer

from vlm_demo.backends.checkpoints import adapters, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.layout import is_original
from vlm_demo.backends.checkpoints.processor_files import HOW_TO_NAME, ProcessorFiles
from vlm_demo.backends.families import family_class
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.original_llava.mapping import describe
from vlm_demo.core.errors import ModelError, UnusableModelError, VlmDemoError, first_line
from vlm_demo.core.settings import Settings


@dataclass(frozen=True)
class Checkpoint:
    name: str
    snapshot: Snapshot
    family: Family
    notes: tuple[str, ...]


def open_checkpoint(
    name: str, snapshot: Snapshot, files: ProcessorFiles, settings: Settings
) -> Checkpoint:
    _quiet_libraries()
    saved = layout.read_json(snapshot.config_folder / layout.CONFIG)
    family_type = family_class(saved, name)
    # Anything but a plain True or False would let transformers prompt on the terminal.
    options = {"trust_remote_code": settings.trust_remote_code, "local_files_only": True}
    reading = "config"
    try:
        if is_original(saved):
            reading = "config or tokenizer"
            mapped = describe(snapshot.folder, name, snapshot.config_folder)
            config, processor, notes = mapped.config, mapped.processor, mapped.notes
        else:
            config = AutoConfig.from_pretrained(snapshot.folder, **options)
            _check_model_class(name, config, settings.trust_remote_code)
            _check_quantiser(config)
            reading = "processor"
            processor, notes = _load_processor(files, options), files.notes
            _check_processor(name, processor, files)
            if snapshot.adapter and files.origin("tokenizer") == snapshot.adapter.folder:
                # It may add tokens, whose rows the adapter then holds.
                text = config.get_text_config()
                text.vocab_size = max(text.vocab_size, len(processor.tokenizer))
        family = family_type(processor, config, settings.limits.context_tokens)
    except VlmDemoError:
        raise
    except Exception as error:
        raise _explain(name, reading, error) from error
    return Checkpoint(name, snapshot, family, (*notes, *adapters.notes(name, snapshot)))


def _check_model_class(name: str, config: Any, trusted: bool) -> None:
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return
    if "AutoModelForImageTextToText" not in getattr(config, "auto_map", {}):
        raise UnusableModelError(
            f"{name} is a {config.model_type} model, which transformers cannot run from pictures"
            " and text to text; look for a conversion, often named with -hf."
        )
    if not trusted:
        raise _needs_own_code(name)


def _check_quantiser(config: Any) -> None:
    """Its missing package would otherwise show only after the download."""
    if saved := getattr(config, "quantization_config", None):
        # Any other complaint is about the device, which loading chooses and checks.
        with suppress(ValueError, RuntimeError):
            quantiser = AutoHfQuantizer.from_config(saved, pre_quantized=True)
            quantiser.validate_environment(device_map=None)


def _needs_own_code(name: str) -> UnusableModelError:
    return UnusableModelError(
        f"{name} needs to run remote code of its own; if you host this and trust it, give"
        " --trust-remote-code or set VLM_DEMO_TRUST_REMOTE_CODE=1."
    )


def _load_processor(files: ProcessorFiles, options: dict[str, bool]) -> Any:
    if not files.lent:
        return AutoProcessor.from_pretrained(files.folder, **options)
    # Part by part, so that a fine-tune keeps the tokens and the template it was trained with.
    with tempfile.TemporaryDirectory() as merged:
        for path in files.paths():
            shutil.copyfile(path, Path(merged, path.name))
        return AutoProcessor.from_pretrained(merged, **options)


def _check_processor(name: str, processor: Any, files: ProcessorFiles) -> None:
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise UnusableModelError(f"The processor of {name} does not take pictures; {HOW_TO_NAME}.")
    if not hasattr(processor.tokenizer, "backend_tokenizer"):
        raise UnusableModelError(
            f"{name} has a tokenizer with which typed control tokens cannot be disarmed; use a"
            " copy that has a tokenizer.json."
        )
    # Older checkpoints keep the template with the tokenizer.
    lent = layout.optional_json(files.origin("chat template") / "tokenizer_config.json")
    processor.chat_template = (
        processor.chat_template or processor.tokenizer.chat_template or lent.get("chat_template")
    )


def _explain(name: str, reading: str, error: Exception) -> ModelError:
    if "trust_remote_code" in str(error):
        return _needs_own_code(name)
    if "does not recognize this architecture" in str(error):
        return UnusableModelError(
            f"{name} has an architecture that transformers {transformers.__version__} does not"
            " know; upgrade transformers."
        )
    if isinstance(error, ImportError):
        return ModelError(f"{name} needs a package: {first_line(error)}; install it and retry.")
    return UnusableModelError(
        f"The {reading} of {name} cannot be read ({first_line(error)}); fetch its files again."
    )


@cache
def _quiet_libraries() -> None:
    """What matters in their output reaches the user as a note or an error."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.getLogger("transformers").setLevel(logging.CRITICAL)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module=r"(transformers|torch|torchvision|accelerate)\b")
