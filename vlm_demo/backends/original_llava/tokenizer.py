"""The checkpoint's tokenizer, with the tokens that the authors' code supplies at run time."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import Qwen2Tokenizer, TokenizersBackend
from transformers.utils import requires_backends

from vlm_demo.backends.checkpoints import layout
from vlm_demo.backends.original_llava.conversation import choose_format
from vlm_demo.backends.original_llava.recipe import Recipe, unmappable

IMAGE, VIDEO = "<image>", "<video>"
_START, _END = "<im_start>", "<im_end>"


def load_tokenizer(recipe: Recipe, folder: Path) -> Any:
    tokenizer = _tokenizer_class(folder).from_pretrained(folder, local_files_only=True)
    stated = layout.optional_json(folder / "tokenizer_config.json").get("add_bos_token")
    usual = recipe.language_model != "qwen2"
    tokenizer.add_eos_token = False
    tokenizer.add_bos_token = bool(tokenizer.bos_token) and (usual if stated is None else stated)
    _add(tokenizer, *choose_format(recipe, tokenizer.get_vocab()).control_tokens)
    if recipe.config.get("mm_use_im_start_end"):
        _add_picture_brackets(recipe, tokenizer)
    _add(tokenizer, IMAGE, *([VIDEO] if recipe.model_type == "llava_onevision" else []))
    return tokenizer


def picture_text(recipe: Recipe, tokenizer: Any, placeholder: str) -> str:
    """What stands for a picture in a prompt, so that it gives the authors' tokens."""
    if recipe.config.get("mm_use_im_start_end"):
        return f"{_START}{placeholder}{_END}\n"
    # They tokenise the text after a picture on its own, so SentencePiece starts it with a space.
    as_one_text = tokenizer.tokenize(f"{placeholder}\n")[1:] == tokenizer.tokenize("\n")
    return f"{placeholder}\n" if as_one_text else f"{placeholder} \n"


def _tokenizer_class(folder: Path) -> Any:
    """The generic class follows the files; `LlamaTokenizer` would impose its own spacing."""
    if (folder / "tokenizer.json").is_file():
        return TokenizersBackend
    if (folder / "tokenizer.model").is_file():
        requires_backends(TokenizersBackend, ["sentencepiece", "protobuf"])
        return TokenizersBackend
    return Qwen2Tokenizer  # vocab.json and merges.txt


def _add_picture_brackets(recipe: Recipe, tokenizer: Any) -> None:
    """In the order of training, which gave them their rows of the embeddings."""
    if _START not in tokenizer.get_vocab() and recipe.config.get("mm_use_im_patch_token", True):
        _add(tokenizer, "<im_patch>")
    _add(tokenizer, _START, _END)
    rows = recipe.config.get("vocab_size") or len(tokenizer)
    if max(tokenizer.convert_tokens_to_ids([_START, _END])) >= rows:
        what = f"mm_use_im_start_end but no embeddings for {_START} and {_END}"
        raise unmappable(recipe.name, what, "check that setting in its config.json")


def _add(tokenizer: Any, *tokens: str) -> None:
    """A token that the vocabulary already has keeps its id."""
    added = [AddedToken(token, special=True, normalized=False) for token in tokens]
    tokenizer.add_tokens(added, special_tokens=True)
