from vlm_demo.core.events import Text, Token
from vlm_demo.tasks.reply import Reply


def test_a_stopped_answer_counts_its_tokens_even_if_only_text_was_sent():
    local, remote = Reply("local"), Reply("remote")
    local.apply(Token(7, b"It is red", -0.1))
    for reply in (local, remote):
        reply.apply(Text("It is red"))
    assert [each.answer().usage.completion_tokens for each in (local, remote)] == [1, 3]
