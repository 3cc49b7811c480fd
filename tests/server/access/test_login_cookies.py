import time

from vlm_demo.server.login import LIFETIME_S, LoginCookies

PASSWORDS = {"ann": "one", "bo": "one"}


def test_a_cookie_outlasts_a_restart_but_not_a_new_password_or_another_folder(tmp_path):
    cookie = LoginCookies(tmp_path, PASSWORDS).issue("bo")
    assert LoginCookies(tmp_path, PASSWORDS).user_of(cookie) == "bo"
    assert LoginCookies(tmp_path, {**PASSWORDS, "ann": "two"}).user_of(cookie) == "bo"
    assert LoginCookies(tmp_path, {**PASSWORDS, "bo": "two"}).user_of(cookie) is None
    assert LoginCookies(tmp_path / "other", PASSWORDS).user_of(cookie) is None
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_a_cookie_expires_and_cannot_be_extended(tmp_path, monkeypatch):
    cookies = LoginCookies(tmp_path, PASSWORDS)
    name, expiry, signature = cookies.issue("ann").split(".")
    later = time.time() + LIFETIME_S + 5
    monkeypatch.setattr(time, "time", lambda: later)
    for changed in (expiry, int(expiry) + LIFETIME_S, "", "²"):
        assert cookies.user_of(f"{name}.{changed}.{signature}") is None


def test_logging_out_ends_that_cookie_alone_and_for_good(tmp_path):
    cookies = LoginCookies(tmp_path, PASSWORDS)
    here, elsewhere = cookies.issue("ann"), cookies.issue("ann")
    cookies.withdraw(here)
    restarted = LoginCookies(tmp_path, PASSWORDS)
    assert (restarted.user_of(here), restarted.user_of(elsewhere)) == (None, "ann")
