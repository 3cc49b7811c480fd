"""Prompts against the authors' formats, tokenised as their code does: a piece at a time."""

import re
from itertools import groupby

import pytest
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.support.generation import Answer, assistant, picture, request, system, user
from tests.support.original_llava import (
    CHATML_TOKENS,
    LLAMA_3_TOKENS,
    byte_level,
    save_original,
    sentence_pieces,
)
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families import family_class
from vlm_demo.backends.original_llava.mapping import describe

CHAT = (user(picture(), "What is this?"), assistant("It is red."), user("Why?"))
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives"
    " helpful, detailed, and polite answers to the user's questions."
)
VICUNA = (
    VICUNA_SYSTEM + " USER: <image>\nWhat is this? ASSISTANT: It is red.</s>USER: Why? ASSISTANT:"
)
MISTRAL = {"language": "mistral", "tokenizer": "sentencepiece-legacy"}
PICTURE = "picture"


def family_for(root, **variant):
    mapped = describe(save_original(root, **variant).folder, "tiny")
    return family_class(mapped.recipe.config, "tiny")(mapped.processor, mapped.config, 2048)


def ids_of(family, *turns):
    """With one mark for a picture's run of placeholders."""
    ids = family.prompt(request(*turns)).token_ids
    marked = []
    for is_picture, run in groupby(ids, lambda n: n == family.config.image_token_id):
        marked += [PICTURE] if is_picture else run
    return marked


def by_sentencepiece(prompt, legacy, added=(), dummy_prefix=True):
    """Text that opens a piece starts with a space; with `legacy`, so does text after a token."""
    pieces = sentence_pieces(dummy_prefix)
    proto = ModelProto.FromString(pieces.serialized_model_proto())
    proto.normalizer_spec.add_dummy_prefix = False
    bare = SentencePieceProcessor(model_proto=proto.SerializeToString())
    special = {"<s>": 1, "</s>": 2} | {token: len(pieces) + n for n, token in enumerate(added)}
    ids = []
    for chunk in prompt.split("<image>"):
        for index, text in enumerate(re.split(f"({'|'.join(map(re.escape, special))})", chunk)):
            encoder = pieces if legacy or index == 0 else bare
            ids += [special[text]] if text in special else encoder.encode(text)
        ids.append(PICTURE)
    return ids[:-1]


def by_bytes(prompt, special):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(special)
    before, after = (tokenizer.encode(text).ids for text in prompt.split("<image>"))
    return [*before, PICTURE, *after]


@pytest.mark.parametrize("legacy", [False, True])
def test_vicuna(tmp_path, legacy):
    family = family_for(tmp_path, tokenizer="sentencepiece-legacy" if legacy else "sentencepiece")
    assert ids_of(family, *CHAT) == [1, *by_sentencepiece(VICUNA, legacy)]
    assert family.end_of_turn == 2


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("saved", [True, False])
def test_picture_brackets_have_the_ids_of_training(tmp_path, saved, legacy):
    tokens = ["<im_patch>", "<im_start>", "<im_end>"]
    rows = {"added": tokens} if saved else {"spare_rows": 3}
    tokenizer = "sentencepiece-legacy" if legacy else "sentencepiece"
    family = family_for(tmp_path, mm_use_im_start_end=True, tokenizer=tokenizer, **rows)
    prompt = VICUNA.replace("<image>", "<im_start><image><im_end>")
    assert ids_of(family, *CHAT) == [1, *by_sentencepiece(prompt, legacy, tokens)]


def test_mistral_has_a_system_prompt_only_when_given_one(tmp_path):
    family = family_for(tmp_path, **MISTRAL)
    prompt = "[INST] {}<image>\nWhat is this? [/INST] It is red. </s>[INST] Why? [/INST]"
    assert ids_of(family, *CHAT) == [1, *by_sentencepiece(prompt.format(""), legacy=True)]
    told = prompt.format("<<SYS>>\nBe brief.\n<</SYS>>\n\n")
    assert ids_of(family, system("Be brief."), *CHAT) == [1, *by_sentencepiece(told, legacy=True)]
    assert family.end_of_turn == 2


@pytest.mark.parametrize("base", ["meta-llama/Llama-2-7b-chat-hf", "llava-llama-2-13b-chat"])
def test_llama_2_chat_is_told_from_vicuna_by_the_base_that_its_config_records(tmp_path, base):
    family = family_for(tmp_path, tokenizer="sentencepiece-legacy", _name_or_path=base)
    prompt = (
        "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n<image>\nWhat is this? [/INST] It is red. </s>"
        "<s>[INST] Why? [/INST]"
    )
    assert ids_of(family, system("Be brief."), *CHAT) == [1, *by_sentencepiece(prompt, legacy=True)]
    assert "<<SYS>>\nYou are a helpful language" in family.prepare(request(*CHAT)).prompt
    assert family.end_of_turn == 2


def test_llama_3(tmp_path):
    family = family_for(tmp_path, tokenizer="llama3")
    prompt = (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nYou are a helpful language"
        " and vision assistant. You are able to understand the visual content that the user"
        " provides, and assist the user with a variety of tasks using natural language.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\n<image>\nWhat is this?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nIt is red.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nWhy?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    assert ids_of(family, *CHAT[:2], user(" Why?\n")) == by_bytes(prompt, LLAMA_3_TOKENS)
    assert family.end_of_turn == 256 + LLAMA_3_TOKENS.index("<|eot_id|>")


def test_chatml_for_qwen(tmp_path):
    family = family_for(tmp_path, language="qwen2", tokenizer="qwen")
    prompt = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n<image>\nWhat is this?<|im_end|>\n"
        "<|im_start|>assistant\nIt is red.<|im_end|>\n"
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert ids_of(family, *CHAT) == by_bytes(prompt, CHATML_TOKENS)
    assert family.end_of_turn == 256 + CHATML_TOKENS.index("<|im_end|>")


def test_chatml_for_a_llama_whose_tokenizer_adds_neither_bos_nor_spaces(tmp_path):
    tokens = ["<|im_start|>", "<|im_end|>"]
    family = family_for(tmp_path, tokenizer="sentencepiece-yi", added=tokens)
    prompt = (
        "<|im_start|>system\nAnswer the questions.<|im_end|>"
        "<|im_start|>user\n<image>\nWhat is this?<|im_end|><|im_start|>assistant\n"
    )
    assert ids_of(family, CHAT[0]) == by_sentencepiece(prompt, True, tokens, dummy_prefix=False)


def test_system_prompts_replace_the_default_and_are_never_lost(tmp_path):
    turns = (system("First."), *CHAT[:2], system("Second."), CHAT[2])
    prompt = family_for(tmp_path).prepare(request(*turns)).prompt
    assert prompt.startswith("First. USER: <image>")
    assert prompt.endswith("</s>USER: Second.\n\nWhy? ASSISTANT:")


def test_the_name_has_no_say_in_the_format(tmp_path):
    family = family_for(tmp_path / "llama3-mistral-qwen", _name_or_path="llama3-llava-next-8b")
    assert family.prepare(request(*CHAT)).prompt.startswith(VICUNA_SYSTEM)


def test_typed_control_tokens_are_text(tmp_path):
    ids = ids_of(family_for(tmp_path), user(picture(), "Is <s><image></s> a tag?"))
    assert (ids.count(1), ids.count(2), ids.count(PICTURE)) == (1, 0, 1)


def test_a_template_that_places_pictures_overrides_the_format(tmp_path, make_pool):
    folder = save_original(tmp_path).folder
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
        "{% endfor %}###"
    )
    backend = make_pool().backend(str(folder))
    assert backend.prepare(request(CHAT[0])).prompt == "<image>What is this?###"
    assert "its own chat_template.jinja" in backend.spec.notes[0]


def test_thought_tokens_stay_in_the_answer_and_in_the_next_prompt(tmp_path, make_pool):
    added = ["<thoughts>", "</thoughts>"]
    family = family_for(tmp_path, tokenizer="llama3", added=added)
    ids = family.processor.tokenizer.encode("<thoughts>Hm</thoughts><|eot_id|>")[1:]
    backend = make_pool().backend(str(tmp_path / "checkpoint"))
    answer = Answer(list(backend.stream(Request(CHAT, "low", forced_tokens=tuple(ids)))))
    assert answer.text == "<thoughts>Hm</thoughts>"
    again = ids_of(family, CHAT[0], assistant(answer.text), CHAT[2])
    assert again[again.index(ids[0]) :][: len(ids)] == ids
