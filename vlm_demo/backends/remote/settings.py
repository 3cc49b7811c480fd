"""How servers are called."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from vlm_demo.core.errors import InputError

_PREFIX = "VLM_DEMO_SERVER_"
KEY_VARIABLE = f"{_PREFIX}KEY"


class ServerSettings(BaseSettings):
    """Each field is also the environment variable `VLM_DEMO_SERVER_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    timeout_seconds: PositiveFloat = 120  # for the first piece of an answer, and for each next one
    retries: NonNegativeInt = 2
    concurrency: PositiveInt = 8  # requests open at once, on each server
    context_tokens: PositiveInt | None = None  # of a server that does not tell its own


def load_server_settings() -> ServerSettings:
    try:
        return ServerSettings()
    except ValidationError as error:
        problem = error.errors()[0]
        variable = _PREFIX + str(problem["loc"][0]).upper()
        raise InputError(
            f"{problem['input']!r} is not a valid {variable}: {problem['msg'].lower()}."
        ) from error
