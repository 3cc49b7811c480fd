import signal
import sys

import pytest

from scripts.load.orders import CheckError, Order, Outcome, check_tags, make_orders
from scripts.load.report import Report
from scripts.load.run import run_load
from scripts.load.server import Server
from tests.support.api import wait_until
from tests.support.server import ROOT, serving

USERS, REQUESTS, SEED = 2, 6, 717  # these six take every route, and meet every mishap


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
    # After one request, libraries are still being imported and paged in.
    assert [failure for failure in report.failures if failure[0] != "memory"] == []
    whole, different = report.figures["Whole answers compared, different ones among them"].split(
        ", "
    )
    assert int(whole) == int(different) > 0


@pytest.mark.parametrize(
    ("mishap", "got", "checks"),
    [
        ("", Outcome(["One two"]), []),
        ("", Outcome(["One"]), ["wrong answer"]),
        ("", Outcome(refusal="No."), ["error"]),
        ("stop", Outcome(["One"]), []),
        ("stop", Outcome(["Two"]), ["wrong answer"]),
        ("bad file", Outcome(["One two"]), ["error"]),
    ],
)
def test_an_answer_must_be_the_one_given_alone(mishap, got, checks):
    order, report = Order("u0r0x", 0, "API, whole", mishap, "a", "b", None, False, 1), Report()
    report.compare_answers([order], {order.tag: got}, {order.tag: Outcome(["One two"])})
    assert [check for check, _ in report.failures] == checks


def test_a_server_that_leaks_fails_each_check(tmp_path):
    command, report = (sys.executable, "-m", "tests.scripts.faulty_server"), Report()
    with serving(tmp_path, command=command, env={"PYTHONPATH": str(ROOT)}) as (url, process):
        server = Server(tmp_path, url, process)
        early = server.holdings()
        process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "on purpose" in server.log)
        report.compare_holdings(early, server.holdings(), 1)
        report.read_log(server.log)
        report.judge_ending(*server.terminate(30), 30)
    assert [check for check, _ in report.failures] == [
        "leaked threads",
        "leaked file descriptors",
        "leaked child processes",
        "memory",
        "log",
        "SIGTERM",
    ]
    assert "forgotten" in dict(report.failures)["leaked threads"]
