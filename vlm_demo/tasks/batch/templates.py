"""The system prompts that LlamaFactory's templates add, which its fine-tunes expect."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vlm_demo.backends.contract import Backend, Request, Turn
from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.rows import Row

_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives"
    " helpful, detailed, and polite answers to the user's questions."
)
_SYSTEM_PROMPTS = {
    **dict.fromkeys(["llava", "llava_next"], _VICUNA),
    **dict.fromkeys(["llava_next_qwen", "qwen2_vl"], "You are a helpful assistant."),
    **dict.fromkeys(["llava_next_llama3", "llava_next_mistral", "llava_next_yi"], ""),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_nothink"], ""),
}


def system_of_template(name: str) -> str:
    if name not in _SYSTEM_PROMPTS:
        raise InputError(
            f"--template takes {', '.join(_SYSTEM_PROMPTS)}. For any other, leave it out and give"
            " its system prompt with --system: the checkpoint's own chat template does the rest."
        )
    return _SYSTEM_PROMPTS[name]


def with_system(rows: Iterable[Row], system: str) -> Iterator[Row]:
    return (replace(row, system=row.system or system) for row in rows)


def system_for_model(backend: Backend) -> str:
    """What LlamaFactory would add and the checkpoint's own template does not."""
    prompt = backend.prepare(Request((Turn("user", ("Hello",)),), "low")).prompt
    is_vicuna = backend.spec.family == "LLaVA-1.5" and backend.spec.engine == "server"
    return _VICUNA if is_vicuna or prompt.rstrip().endswith("ASSISTANT:") else ""
