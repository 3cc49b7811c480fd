"""Guessing a password is slowed at every door. The addresses are labels: nothing is sent."""

import base64

import pytest
from starlette.requests import Request

from tests.support.guarded import AUTH, KEY, PASSWORDS
from vlm_demo.core.settings import load_settings
from vlm_demo.server.http import RefusedError
from vlm_demo.server.login import MOST_GUESSES, MOST_GUESSES_AT_A_NAME, Credentials

DOORS = ("login", "bearer", "basic")
RIGHT = PASSWORDS["ann"]


def status(credentials, door, password, address="home", user="ann"):
    login = (password if door == "key" else f"{user}:{password}").encode()
    header = b"Basic " + base64.b64encode(login) if door == "basic" else b"Bearer " + login
    scope = {"type": "http", "client": (address, 1), "headers": [(b"authorization", header)]}
    try:
        if door == "login":
            credentials.check_login(Request(scope), user, password)
        else:
            credentials.check_api(Request(scope))
    except RefusedError as refusal:
        return refusal.status
    return 200


@pytest.fixture
def credentials():
    return Credentials(load_settings(auth=AUTH))


@pytest.mark.parametrize("door", DOORS)
def test_guesses_at_one_door_close_them_all_and_a_right_login_forgives_none(credentials, door):
    for guess in range(MOST_GUESSES):
        assert status(credentials, "basic", PASSWORDS["bo"], user="bo") == 200
        assert status(credentials, door, f"guess{guess}") == 401
    assert [status(credentials, each, RIGHT) for each in DOORS] == [429] * 3


@pytest.mark.parametrize("user", ["ann", "nobody"])
def test_changing_address_gains_little_and_locks_nobody_out_of_home(credentials, user):
    assert status(credentials, "login", RIGHT) == 200
    tries = range(MOST_GUESSES_AT_A_NAME + 5)
    statuses = [status(credentials, DOORS[n % 3], "guess", f"place {n}", user) for n in tries]
    assert statuses == [401] * MOST_GUESSES_AT_A_NAME + [429] * 5
    assert status(credentials, "bearer", RIGHT, "elsewhere", f" {user}") == 429
    assert status(credentials, "bearer", RIGHT) == 200
    assert status(credentials, "login", PASSWORDS["bo"], "elsewhere", "bo") == 200


@pytest.mark.parametrize("door", ["bearer", "basic"])
def test_with_a_key_the_api_says_nothing_about_passwords(door):
    credentials = Credentials(load_settings(auth=AUTH, api_key=KEY))
    assert status(credentials, door, RIGHT) == status(credentials, door, "wrong") == 401


@pytest.mark.parametrize("auth", [(), AUTH])
def test_guessing_the_key_is_slowed_but_a_missing_key_is_no_guess(auth):
    credentials = Credentials(load_settings(auth=auth, api_key=KEY))
    assert {status(credentials, "key", "") for _ in range(2 * MOST_GUESSES)} == {401}
    assert status(credentials, "key", KEY) == 200
    guesses = [status(credentials, "key", f"sk-{n}", "away") for n in range(MOST_GUESSES + 1)]
    assert guesses == [401] * MOST_GUESSES + [429]
    assert status(credentials, "key", KEY, "away") == 429
    for n in range(MOST_GUESSES_AT_A_NAME):
        status(credentials, "key", "sk-wrong", f"place {n}")
    assert status(credentials, "key", "sk-wrong", "one more place") == 429
    assert status(credentials, "key", KEY) == 200
