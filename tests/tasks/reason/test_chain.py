import json

import pytest

from vlm_demo.tasks.reason.chain import Chain, Step, format_chain, parse_chain

TITLED = (Step("Read", "June is tallest."), Step("Add up", "12 + 30 = 42"))
UNTITLED = tuple(Step("", step.content) for step in TITLED)
LINES = "Read: June is tallest.\nAdd up: 12 + 30 = 42"
OBJECTS = [{"title": s.title, "content": s.content, "next_action": "continue"} for s in TITLED]
TITLED_FORMS = [
    LINES,
    LINES.replace("\n", "\r\n\r\n"),
    "\ufeff " + LINES,
    LINES.replace(" ", "\xa0"),
    "    Read: June is tallest.\n    Add up: 12 + 30 = 42",
    f"<thoughts>{LINES}</thoughts>",
    f"<think>\n{LINES}",
    f"{LINES}\n</think>\n",
    f"```text\n{LINES}\n```",
    f"Reasoning:\n{LINES}",
    "1. Read: June is tallest.\n2. Add up: 12 + 30 = 42",
    "## Steps\n1) **Read**: June is tallest.\n2) **Add up:** 12 + 30 = 42",
    "1. Read: June is tallest. 2. Add up: 12 + 30 = 42",
    "Step 1: Read: June is tallest. Step 2: Add up: 12 + 30 = 42",
    "**Step 1: Read**\nJune is tallest.\n\n**Step 2: Add up**\n12 + 30 = 42",
    "Step 1: Read\nJune is tallest.\nStep 2: Add up\n12 + 30 = 42",
    "**1. Read**\nJune is tallest.\n**2. Add up**\n12 + 30 = 42",
    "### Read\nJune is tallest.\n\n---\n### Step 2: Add up\n\n12 + 30 = 42",
    "**Read**\nJune is tallest.\n**Add up**\n12 + 30 = 42",
    "- Read: June is tallest.\n- Add up: 12 + 30 = 42",
    json.dumps(OBJECTS),
    json.dumps({"steps": OBJECTS}, indent=2),
    str(OBJECTS),
    "\n".join(map(json.dumps, OBJECTS)),
    "".join(map(json.dumps, OBJECTS)),
    f"```json\n{json.dumps(OBJECTS, indent=1)}\n```",
    "\n".join(f"```json\n{json.dumps(item)}\n```" for item in OBJECTS),
    f"<thoughts>{json.dumps(OBJECTS)}</thoughts>",
    json.dumps([{"step": 1, **item} for item in OBJECTS]),
]


@pytest.mark.parametrize("text", TITLED_FORMS)
def test_every_form_gives_the_same_titled_steps(text):
    assert parse_chain(text) == Chain(TITLED, "")


@pytest.mark.parametrize("text", TITLED_FORMS)
def test_no_marker_flashes_while_a_chain_streams_in(text):
    for end in range(len(text)):
        chain = parse_chain(text[:end])
        shown = "".join(step.title + step.content for step in chain.steps) + chain.answer
        assert not set(shown) & set("<>{}[]\"'`#*_"), text[:end]


@pytest.mark.parametrize(
    "text",
    [
        "June is tallest.\n\n12 + 30 = 42",
        "1. June is tallest.\n2. 12 + 30 = 42",
        "1. June is tallest.\n1. 12 + 30 = 42",
        "**Step 1:** June is tallest.\n**Step 2:** 12 + 30 = 42",
        "Step 1\nJune is tallest.\nStep 2 - 12 + 30 = 42",
        "* June is tallest.\n* 12 + 30 = 42",
        '{"steps": ["June is tallest.", "12 + 30 = 42"]}',
    ],
)
def test_steps_without_titles_get_none(text):
    assert parse_chain(text).steps == UNTITLED


@pytest.mark.parametrize("opening", ["Values:", "1. Values:", "- Values:", "### Values"])
@pytest.mark.parametrize(
    "values",
    [
        "2019: 45\n2020: 50",
        "- March: 120\n- April: $1,300.50",
        "March: 120 bikes\nApril: 45%",
        "1. March: 120\n2. April: 130",
        '{"March": 120, "April": 130}',
        "120\n130.",
    ],
)
def test_a_list_of_values_stays_in_its_step(opening, values):
    following = opening.replace("Values", "Conclusion").replace("1.", "2.")
    chain = parse_chain(f"{opening}\n{values}\n{following}\nApril is higher.")
    assert chain.steps == (Step("Values", values), Step("Conclusion", "April is higher."))


@pytest.mark.parametrize(
    "text",
    [
        "The value is 2. Then it rises to 3. That is all.",
        "The train leaves at 10:30 from https://example.org.",
        "<image> and <|im_end|> and <end_of_utterance> are only text.",
        "42.",
        "3.5 is the mean, and 2 < 3",
        "-5 is the lowest.",
        "[1, 2, 3]",
        'The legend says {"red" and stops.',
        "As in step 1. Nothing else.",
        "```python\n# add\n1. + 2.\n```",
    ],
)
def test_lookalike_markers_are_ordinary_text(text):
    assert parse_chain(text) == Chain((Step("", text),), "")


@pytest.mark.parametrize(
    "ending",
    [
        "\nFinal answer: 42",
        "\n\n**Answer:** 42.",
        "\n**Final Answer: 42**",
        "\n### Final answer\n\n42",
        "\nThe answer is: 42",
        "<answer> 42 </answer>",
        "</think><answer>42",
        "</thoughts>\n42",
        "</think>The answer is **42**.",
        "</think>\nFinal answer: $\\boxed{42}$",
        "\nAnswer: 42</think>",
        '\n{"title": "Final Answer", "content": "42"}',
        '\n{"answer": 42}',
    ],
)
def test_a_labelled_answer_is_lifted_out(ending):
    assert parse_chain(LINES + ending) == Chain(TITLED, "42")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So the answer is 3.5. That fits.", "3.5"),
        ("It comes to \\boxed{\\frac{1}{2}} in all.", "\\frac{1}{2}"),
        ("Add them. Final answer: the U.S.", "the U.S."),
        ("The answer is 41. No, the answer is 42.", "42"),
        ("The answer is not obvious.", ""),
    ],
)
def test_an_answer_in_passing_stays_in_its_step(text, answer):
    assert parse_chain(text) == Chain((Step("", text),), answer)


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        ("2. Conclusion: The difference is 15.", "The difference is 15"),
        ("Conclusion: The difference is 15.", "The difference is 15"),
        ("So June is 15 higher.", "June is 15 higher"),
        ("So we need to subtract.", ""),
        ("So June is higher.\n2. Check: the axis.", ""),
    ],
)
def test_a_closing_conclusion_is_the_answer(ending, answer):
    assert parse_chain(f"1. Read: 45 and 30.\n{ending}").answer == answer


def test_reasoning_after_a_block_is_kept_as_steps():
    chain = parse_chain("<think>Look.</think>June is tallest.\n\nAnswer: June\n\nI hope so.")
    assert [step.content for step in chain.steps] == ["Look.", "June is tallest.", "I hope so."]
    assert chain.answer == "June"


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ('[{"title": "Read", "content": "June is ta', Step("Read", "June is ta")),
        ('{"title": "Read", "content": "caf\\u00e9', Step("Read", "café")),
        ('{"title": "Read", "content": "The "June" bar"}', Step("Read", 'The "June" bar')),
        ('{"content": "2 \\times 3\\nis 6", "title": "Read"}', Step("Read", "2 \\times 3\nis 6")),
        ('{"title": "Read", "bars": [1, 2], "sure": true}', Step("Read", "bars: 1\n2\nsure: true")),
        ('```json\n{"title": "Read", "content": "June",\n```', Step("Read", "June")),
        ('{"title": null, "content": "June"}', Step("", "June")),
        ('{"observation": "June"}', Step("", "observation: June")),
    ],
)
def test_odd_json_is_still_read(text, step):
    assert parse_chain(text).steps == (step,)


def test_nested_lists_and_paragraphs_stay_in_a_numbered_step():
    chain = parse_chain("1. Read\n   1. the axis\n   2. the bars\n\nNote: slowly\n2. Add")
    assert [step.content for step in chain.steps] == [
        "Read\n   1. the axis\n   2. the bars\n\nNote: slowly",
        "Add",
    ]


def test_an_introduction_does_not_swallow_the_steps():
    chain = parse_chain("Let us go step by step:\n1. Read it.\n2. Add up.")
    assert [step.content for step in chain.steps] == ["", "Read it.", "Add up."]


@pytest.mark.parametrize("text", ["", " \n", "<think></think>", "<thou", "```json\n[{", "["])
def test_markers_alone_give_an_empty_chain(text):
    assert parse_chain(text) == Chain((), "")


def test_a_chain_is_written_one_entry_a_step():
    assert format_chain(TITLED) == LINES


def test_awkward_steps_survive_being_written_and_read():
    steps = (
        Step("What the chart shows", "Rentals."),
        Step("Values needed", "- March: 120\n- April is higher\n\nNote: both rounded"),
        Step("Total", "250"),
        Step("", "That seems right."),
        Step("Conclusion", "250"),
    )
    assert parse_chain(format_chain(steps)).steps == steps
