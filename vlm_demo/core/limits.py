"""Every limit on input, in one place."""

from pydantic import PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict


class Limits(BaseSettings):
    """Each field is also the environment variable `VLM_DEMO_LIMIT_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix="VLM_DEMO_LIMIT_", env_ignore_empty=True, frozen=True
    )

    file_mb: PositiveFloat = 200
    files: PositiveInt = 32
    megapixels: PositiveFloat = 210
    pdf_pages: PositiveInt = 5_000
    video_minutes: PositiveFloat = 30
    message_chars: PositiveInt = 100_000
    new_tokens: PositiveInt = 16_384
    samples: PositiveInt = 8  # answers to one API request
    waiting_requests: PositiveInt = 64
    # Some checkpoints allow 262,144 tokens, far more than their caches could hold in memory.
    context_tokens: PositiveInt = 32_768
    gpu_seconds: PositiveInt = 80  # of one ZeroGPU lease; it may count as 120 of quota
    page_seconds: PositiveFloat = 30
    disk_mb: PositiveFloat = 20_000  # a server's uploads, previews, file store and indexes
    saved_conversations: PositiveInt = 1_000  # of one owner
    saved_mb: PositiveFloat = 2_000  # of one owner
    saved_total_mb: PositiveFloat = 20_000

    @property
    def file_bytes(self) -> int:
        return int(self.file_mb * 1_000_000)

    @property
    def disk_bytes(self) -> int:
        return int(self.disk_mb * 1_000_000)
