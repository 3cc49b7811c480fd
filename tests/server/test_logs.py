import logging
import threading
import traceback

from vlm_demo.server.process import tracebacks_without_messages

PROMPT = "What is my salary?"


def fail():
    try:
        raise KeyError(PROMPT)
    except KeyError as error:
        raise ValueError(PROMPT) from error


def log_failure():
    try:
        fail()
    except ValueError as error:
        traceback.print_exc()
        return logging.Formatter().formatException((ValueError, error, error.__traceback__))


def test_a_traceback_shows_where_and_what_kind_but_not_what_was_typed(capsys):
    with tracebacks_without_messages():
        logged = log_failure()
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    log = logged + capsys.readouterr().err
    assert log.count("\nValueError") == log.count("\nKeyError") == 3
    assert "in fail" in log
    assert PROMPT not in log
    assert PROMPT in log_failure()


def test_debugging_keeps_the_message(monkeypatch):
    monkeypatch.setenv("VLM_DEMO_DEBUG", "1")
    with tracebacks_without_messages():
        assert PROMPT in log_failure()
