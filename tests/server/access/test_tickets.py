import time

from vlm_demo.server.login import LIFETIME_S, Tickets

PASSWORDS = {"ann": "one", "bo": "one"}


def test_a_ticket_outlasts_a_restart_but_not_a_new_password_or_another_folder(tmp_path):
    ticket = Tickets(tmp_path, PASSWORDS).issue("bo")
    assert Tickets(tmp_path, PASSWORDS).user_of(ticket) == "bo"
    assert Tickets(tmp_path, {**PASSWORDS, "ann": "two"}).user_of(ticket) == "bo"
    assert Tickets(tmp_path, {**PASSWORDS, "bo": "two"}).user_of(ticket) is None
    assert Tickets(tmp_path / "other", PASSWORDS).user_of(ticket) is None
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_a_ticket_expires_and_cannot_be_extended(tmp_path, monkeypatch):
    tickets = Tickets(tmp_path, PASSWORDS)
    name, expiry, signature = tickets.issue("ann").split(".")
    later = time.time() + LIFETIME_S + 5
    monkeypatch.setattr(time, "time", lambda: later)
    for changed in (expiry, int(expiry) + LIFETIME_S, "", "²"):
        assert tickets.user_of(f"{name}.{changed}.{signature}") is None


def test_logging_out_ends_that_ticket_alone_and_for_good(tmp_path):
    tickets = Tickets(tmp_path, PASSWORDS)
    here, elsewhere = tickets.issue("ann"), tickets.issue("ann")
    tickets.withdraw(here)
    restarted = Tickets(tmp_path, PASSWORDS)
    assert (restarted.user_of(here), restarted.user_of(elsewhere)) == (None, "ann")
