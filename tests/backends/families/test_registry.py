import json
import subprocess
import sys

import pytest

from tests.support.generation import family_of, new_family
from tests.support.miniatures import ARCHITECTURES, CONTEXT_TOKENS, miniature
from vlm_demo.backends.families import FAMILIES, traits_of
from vlm_demo.core.errors import UnusableModelError
from vlm_demo.core.options import DETAILS

TITLES = ["Qwen2-VL", "Qwen2.5-VL", "Qwen3-VL", "LLaVA-1.5", "LLaVA-NeXT", "LLaVA-OneVision"]
TITLES += ["SmolVLM", "SmolVLM2"]


@pytest.mark.parametrize(("architecture", "title"), list(zip(ARCHITECTURES, TITLES, strict=True)))
def test_the_family_comes_from_the_config_and_not_the_name(architecture, title):
    config = json.loads((miniature(architecture) / "config.json").read_text())
    assert family_of(architecture).title == title
    assert traits_of(config, "my-llava-qwen2-vl-smolvlm").title == title


def test_every_tuned_family_has_a_miniature():
    assert {each.model_type for each in FAMILIES if each.implementation} == set(ARCHITECTURES)


def test_the_families_are_known_without_torch():
    code = (
        "import sys, vlm_demo.backends.families; print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("config", "title"),
    [
        ({"model_type": "next_month", "encoder": {"vision_config": {}}}, "next_month"),
        ({"model_type": "llava", "vision_config": {"model_type": "pixtral"}}, "pixtral"),
    ],
)
def test_any_other_model_with_eyes_is_generic_and_gives_no_boxes(config, title):
    traits = traits_of(config, "some/model")
    assert (traits.title, traits.implementation, traits.gives_boxes) == (title, None, False)


@pytest.mark.parametrize(
    ("config", "reason", "suggestion"),
    [
        ({"model_type": "qwen", "visual": {}}, "first-generation Qwen-VL", "qwen2-vl-7b"),
        ({"model_type": "qwen2"}, "text-only", "vlm-demo models"),
        ({"model_type": "llava_mpt"}, "original layout", "Llama, Mistral or Qwen2"),
        ({}, "no model_type", "vlm-demo models"),
        ({"model_type": ["llava"]}, "no model_type", "vlm-demo models"),
    ],
)
def test_an_unsupported_model_gets_a_reason_and_a_suggestion(config, reason, suggestion):
    with pytest.raises(UnusableModelError, match=f"^some/model .*{reason}.*{suggestion}"):
        traits_of(config, "some/model")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_what_each_family_says_of_itself(architecture):
    family = family_of(architecture)
    assert family.context_tokens == CONTEXT_TOKENS
    assert family.details == (("low",) if architecture == "llava" else DETAILS)
    assert family.single_picture == (architecture in ("llava", "llava_next"))
    assert 8 <= family.max_frames <= 32


def test_a_shorter_context_limit_holds_and_allows_fewer_frames():
    family = new_family("llava", context_limit=300)
    assert family.context_tokens == 300
    assert family.max_frames == 3
