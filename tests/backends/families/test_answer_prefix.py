from dataclasses import replace

import pytest

from tests.support.generation import assistant, family_of, picture, request, user
from tests.support.miniatures import ARCHITECTURES


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_started_answer_reads_like_the_start_of_a_finished_one(architecture):
    family, question = family_of(architecture), user(picture(), "Why?")
    started = family.prepare(replace(request(question), answer_prefix="Step 1:")).prompt
    finished = family.prepare(request(question, assistant("Step 1: look"), user("So?"))).prompt
    assert started.endswith("Step 1:")
    assert finished.startswith(started)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_placeholder_in_a_started_answer_is_text(architecture):
    family = family_of(architecture)
    typed = replace(request(user("Why?")), answer_prefix=family.processor.image_token)
    assert family.config.image_token_id not in family.prompt(typed).token_ids
