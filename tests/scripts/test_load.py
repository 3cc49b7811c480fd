import pytest

from scripts.load.orders import CheckError, check_tags, make_orders
from scripts.load.run import run_load

USERS, REQUESTS, SEED = 4, 12, 0


def test_a_seed_repeats_its_requests_and_no_two_are_alike(tmp_path):
    first, second = (make_orders(tmp_path / name, 8, 20, 5) for name in "ab")
    assert [(o.route, o.model, o.mishap, o.file and o.file.name) for o in first] == [
        (o.route, o.model, o.mishap, o.file and o.file.name) for o in second
    ]
    assert len({order.question for order in first}) == 20


def test_another_users_tag_is_noticed():
    check_tags(1, "<p>u1r9x what is shown here?</p>")
    with pytest.raises(CheckError, match="u11r11x"):
        check_tags(1, "<p>u1r9x</p><li>u11r11x</li>")


@pytest.mark.slow
def test_a_short_load_passes(tmp_path):
    report = run_load(tmp_path, USERS, REQUESTS, SEED)
    # After three requests, libraries are still being imported and paged in.
    assert [failure for failure in report.failures if failure[0] != "memory"] == []
    whole, different = report.figures["Whole answers compared, different ones among them"].split(
        ", "
    )
    assert int(whole) == int(different) > 0


@pytest.mark.slow
def test_a_server_that_leaks_and_mixes_up_answers_fails_each_check(tmp_path):
    report = run_load(tmp_path, USERS, REQUESTS, SEED, launcher="tests.scripts.faulty_server")
    assert {check for check, _ in report.failures} >= {
        "wrong answer",
        "leaked threads",
        "leaked file descriptors",
        "leaked child processes",
        "memory",
        "log",
        "SIGTERM",
    }
    assert "forgotten" in dict(report.failures)["leaked threads"]
    assert "but alone" in dict(report.failures)["wrong answer"]
