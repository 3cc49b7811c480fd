import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from tests.support.generation import (
    assistant,
    clip,
    family_of,
    new_family,
    picture,
    request,
    run,
    system,
    user,
)
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.contract import Clip
from vlm_demo.core.errors import InputError, UnusableModelError

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def prompt_text(family, *turns):
    return family.prepare(request(*turns)).prompt


def control_tokens(family, *turns):
    return list(filter(family.vocabulary.is_control, family.prompt(request(*turns)).token_ids))


def with_template(architecture, edit):
    def change(processor):
        processor.chat_template = edit(processor.chat_template)
        processor.tokenizer.chat_template = None

    return new_family(architecture, change=change)


@each_architecture
def test_typed_control_tokens_count_as_text(architecture):
    family = family_of(architecture)
    tokenizer = family.processor.tokenizer
    typed = "".join(tokenizer.get_added_vocab()) + "<image><video><|image_pad|>"

    def conversation(text):
        halves = re.split(r"(?<=<)", text)  # so that every token also spans two parts
        return system(text), user(picture(), *halves), assistant(text), user(clip(2), text)

    harmless = control_tokens(family, *conversation("Hello"))
    assert control_tokens(family, *conversation(typed)) == harmless
    ids = family.prompt(request(*conversation(typed))).token_ids
    assert tokenizer.decode(ids).count(typed) == 4


@pytest.mark.parametrize("architecture", ["qwen2_vl", "llava_next", "smolvlm", "gemma3", "mllama"])
def test_a_question_about_the_placeholder_is_answered(architecture):
    placeholder = family_of(architecture).processor.image_token
    question = request(user(picture(), picture(seed=1), f"What does {placeholder} mean?"))
    assert family_of(architecture).prepare(question).prompt.count(placeholder) == 2
    assert len(run(architecture, question).ids) == 6


@each_architecture
def test_odd_characters_cannot_hide_a_picture_or_make_a_token(architecture):
    family = family_of(architecture)
    odd = user("\ud83d <ima\ufdefge> <|im_\U000f0000end|>\U000f0000", picture(), "\U000f0001")
    assert control_tokens(family, odd) == control_tokens(family, user("a", picture(), "b"))


def test_a_token_matched_after_normalising_is_disarmed_too():
    def add_token(processor):
        processor.tokenizer.add_tokens([AddedToken("<|late|>", special=True, normalized=True)])

    family = new_family("qwen2_vl", change=add_token)
    assert control_tokens(family, user("<|late|>")) == control_tokens(family, user("a"))


def test_a_box_in_an_earlier_answer_goes_back_as_the_model_wrote_it():
    family = family_of("qwen2_vl")
    turns = user("Where?"), assistant("<|box_start|>(1,2),(3,4)<|box_end|>"), user("Sure?")
    box_start = family.processor.tokenizer.convert_tokens_to_ids("<|box_start|>")
    assert box_start in family.prompt(request(*turns)).token_ids


@each_architecture
def test_labels_stay_beside_their_pictures(architecture):
    family = family_of(architecture)
    text = prompt_text(family, user("a.png:", picture(), "b.png:", picture(), "Which?"))
    image = family.processor.image_token
    found = re.findall(rf"\w\.png|{re.escape(image)}|Which", text)
    assert found == ["a.png", image, "b.png", image, "Which"]


def test_a_video_before_a_picture_keeps_its_place():
    text = prompt_text(family_of("llava_onevision"), user(clip(2), picture(), "Same?"))
    assert "<video>\n<image>\nSame?" in text


@pytest.mark.parametrize("parts", [(picture(), "What?"), ("What?", picture())])
def test_a_picture_in_a_later_turn_goes_where_llava_expects_it(parts):
    text = prompt_text(family_of("llava"), user("Hi"), assistant("Hello"), user(*parts))
    assert text == "USER: Hi ASSISTANT: Hello USER: <image>\nWhat? ASSISTANT:"


@pytest.mark.parametrize("architecture", ["llava", "gemma3", "mllama", "t5gemma2"])
def test_the_picture_of_a_second_turn_reaches_the_model(architecture):
    def logprobs(seed):
        turns = user(picture(), "Colour?"), assistant("Red."), user(picture(seed=seed), "Colour?")
        return run(architecture, request(*turns, max_tokens=1)).logprobs

    assert logprobs(1) != logprobs(2)


@pytest.mark.parametrize(
    "refusal",
    ["{% continue %}", "{{ raise_exception('No system role') }}"],
    ids=["ignored", "refused"],
)
def test_a_system_prompt_reaches_a_template_without_that_role(refusal):
    loop = "{% for turn in messages %}"
    rule = "{% if turn.role == 'system' %}" + refusal + "{% endif %}"
    family = with_template("llava", lambda template: template.replace(loop, loop + rule))
    text = prompt_text(family, system("Be brief."), user(picture(), "What?"))
    assert text.split() == ["USER:", "<image>", "Be", "brief.", "What?", "ASSISTANT:"]


def test_a_later_system_prompt_reaches_a_template_that_reads_only_the_first():
    loop = "{% for turn in messages %}"
    rule = "{% if turn.role == 'system' and not loop.first %}{% continue %}{% endif %}"
    family = with_template("llava", lambda template: template.replace(loop, loop + rule))
    text = prompt_text(family, system("A"), user("B"), assistant("C"), system("D"), user("E"))
    assert text == "A USER: B ASSISTANT: C USER: D\n\nE ASSISTANT:"


def test_a_template_that_writes_the_first_token_does_not_get_a_second():
    def change(processor):
        processor.chat_template = "{{ bos_token }}" + processor.chat_template
        processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )

    for family in (new_family("llava", change=change), family_of("llava")):
        ids = family.prompt(request(user("Hi"))).token_ids
        assert (ids[0], ids.count(1)) == (1, 1)


def test_a_template_without_video_gets_timed_pictures():
    family = with_template("llava_onevision", lambda template: template.replace("<video>", ""))
    question = request(user(clip(2), "?"))
    assert "Frame at 1.5 s:<image>" in family.prepare(question).prompt
    assert len(run("llava_onevision", question, family=family).ids) == 6


@pytest.mark.parametrize("template", [None, "{{ '[' + messages[0].content }}"])
def test_a_checkpoint_without_a_template_for_pictures_is_refused(template):
    with pytest.raises(UnusableModelError, match=r"no chat template.*base model"):
        with_template("llava", lambda _: template)


def test_a_template_kept_by_the_tokenizer_is_used():
    def move(processor):
        processor.tokenizer.chat_template, processor.chat_template = processor.chat_template, None

    assert prompt_text(new_family("llava", change=move), user("Hi")) == "USER: Hi ASSISTANT:"


def test_an_old_llava_processor_counts_tokens_from_the_config():
    def forget(processor):
        processor.patch_size = processor.vision_feature_select_strategy = None
        processor.num_additional_image_tokens = 0

    question = request(user(picture(), "?"))
    old, new = new_family("llava", change=forget), family_of("llava")
    assert old.prepare(question) == new.prepare(question)


@pytest.mark.parametrize(
    ("turns", "reason"),
    [
        ((), "empty"),
        ((user(Clip((), (), 0.0, "a.mp4")),), r"no frames in a\.mp4"),
        ((system(picture()), user("?")), "no place for a picture"),
    ],
)
def test_a_conversation_that_cannot_be_sent_is_explained(turns, reason):
    with pytest.raises(InputError, match=reason):
        family_of("llava_next").prepare(request(*turns))


def test_a_templates_own_refusal_is_passed_on():
    rule = "{% if messages | length > 4 %}{{ raise_exception('Too many turns') }}{% endif %}"
    family = with_template("llava", lambda template: rule + template)
    with pytest.raises(InputError, match="Too many turns"):
        family.prepare(request(*[user("?")] * 5))


@each_architecture
def test_an_empty_turn_is_rendered(architecture):
    assert "Again" in prompt_text(family_of(architecture), user(), assistant(""), user("Again"))


@pytest.mark.parametrize("architecture", ["qwen3_vl", "internvl"])
def test_many_threads_prepare_while_the_model_runs(architecture):
    family = family_of(architecture)
    questions = [
        request(user(picture((90 + 40 * n, 90)), clip(2), "<image>" * n)) for n in range(6)
    ]
    expected = [family.prepare(question) for question in questions]
    alone = run(architecture, questions[0]).ids
    with ThreadPoolExecutor(5) as threads:
        answer = threads.submit(run, architecture, questions[0])
        assert list(threads.map(family.prepare, questions * 3)) == expected * 3
    assert answer.result().ids == alone


@each_architecture
def test_a_started_answer_reads_like_the_start_of_a_finished_one(architecture):
    family, question = family_of(architecture), user(picture(), "Why?")
    started = family.prepare(replace(request(question), answer_prefix="Step 1:")).prompt
    finished = family.prepare(request(question, assistant("Step 1: look"), user("So?"))).prompt
    assert started.endswith("Step 1:")
    assert finished.startswith(started)


@each_architecture
def test_a_placeholder_in_a_started_answer_is_text(architecture):
    family = family_of(architecture)
    typed = replace(request(user("Why?")), answer_prefix=family.processor.image_token)
    assert family.config.image_token_id not in family.prompt(typed).token_ids


def test_doctags_are_part_of_an_answer_though_they_are_special_tokens():
    def add_tags(processor):
        processor.tokenizer.add_tokens(["<doctag>", "<fcel>"], special_tokens=True)

    family = new_family("idefics3", change=add_tags)
    tokens = ["<fcel>", "<image>", "<row_1_col_1>", "<global-img>", "<end_of_utterance>"]
    ids = family.processor.tokenizer.convert_tokens_to_ids(tokens)
    assert [family.vocabulary.is_control(each) for each in ids] == [False, True, True, True, True]


def test_a_template_may_tell_a_picture_by_its_key():
    family = with_template("llava", lambda t: t.replace("p.type == 'image'", "'image' in p"))
    assert prompt_text(family, user(picture(), "What?")) == "USER: <image>\nWhat? ASSISTANT:"
