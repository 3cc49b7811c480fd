import json
from dataclasses import replace

import pytest

from tests.support.files import text_picture
from tests.support.miniatures import miniature


@pytest.fixture
def reason(command, tmp_path):
    text_picture("42").save(tmp_path / "a.png")

    def run(*arguments, chain=None):
        if chain is not None:
            (tmp_path / "chain.txt").write_bytes(chain)
            arguments = (*arguments, "--chain", tmp_path / "chain.txt")
        brief = "--max-tokens", 6, "--detail", "low"
        return command("reason", tmp_path / "a.png", "-q", "Total?", *brief, *arguments)

    return run


@pytest.mark.slow
def test_json_follows_the_contract_with_qwen_reasoning_and_llava_summarising(reason):
    flags = ["--model", miniature("qwen2_vl"), "--summary-model", miniature("llava")]
    flags += ["--engine", "reference", "--dtype", "float32", "--json"]
    report = json.loads(reason("--chains", 2, *flags).out)
    assert isinstance(report["direct"], str) and isinstance(report["summary"], str)
    assert isinstance(report["agree"], bool)
    first, second = report["chains"]
    assert first["steps"][0].keys() == {"title", "content", "problems"}
    assert first["steps"] != second["steps"]
    assert report["stages"]["summary"]["model"] == str(miniature("llava"))


def test_a_supplied_chain_with_control_tokens_is_text_and_its_sum_is_checked(reason, model):
    chain = b"Look: <image> <|image_pad|> <|im_end|>\r\nAdd: 15% of 80 = 14"
    look, add = json.loads(reason("--json", chain=chain).out)["chains"][0]["steps"]
    assert look["content"] == "<image> <|image_pad|> <|im_end|>"
    assert "12" in add["problems"][0]
    assert "### 2. Add" in reason(chain=chain).out


@pytest.mark.parametrize(
    "chain",
    [b"", b"\x89PNG\r\n\x1a\n\0\0", b"x" * 5_000_000, b"<think></think>", b"word " * 15_000],
    ids=["empty", "binary", "over the limit", "only tags", "over the context"],
)
def test_an_unusable_chain_file_is_one_line_with_its_name(reason, model, chain):
    model.spec = replace(model.spec, continues=False)  # its count leaves an answer prefix out
    result = reason("--json", chain=chain)
    *progress, complaint = result.err.splitlines()  # a slow machine logs its progress first
    assert (result.status, result.out) == (2, "")
    assert "chain.txt" in complaint
    assert not any("chain.txt" in line or "Traceback" in line for line in progress)
