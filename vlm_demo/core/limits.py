"""Every limit on input, in one place."""

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict


class Limits(BaseSettings):
    """Each field is also the environment variable `VLM_DEMO_LIMIT_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix="VLM_DEMO_LIMIT_", env_ignore_empty=True, frozen=True
    )

    file_mb: PositiveFloat = Field(default=200, description="One file")
    files: PositiveInt = Field(default=32, description="Files in a message")
    megapixels: PositiveFloat = Field(default=210, description="One picture or frame")
    pdf_pages: PositiveInt = Field(default=5_000, description="Pages in a PDF or TIFF")
    video_minutes: PositiveFloat = Field(default=30, description="One video")
    zip_files: PositiveInt = Field(default=10_000, description="Files in a zip")
    zip_mb: PositiveFloat = Field(default=2_000, description="A zip's files, once unpacked")
    message_chars: PositiveInt = Field(
        default=100_000, description="A question, system prompt, chain or prompt file"
    )
    new_tokens: PositiveInt = Field(default=16_384, description="One answer")
    samples: PositiveInt = Field(default=8, description="Answers to one API request")
    waiting_requests: PositiveInt = Field(default=64, description="One model's queue")
    # Some checkpoints allow 262,144 tokens, far more than their caches could hold in memory.
    context_tokens: PositiveInt = Field(
        default=32_768, description="The context, whatever a model allows"
    )
    gpu_seconds: PositiveInt = Field(default=80, description="One ZeroGPU lease")
    page_seconds: PositiveFloat = Field(default=30, description="Work on one PDF page")
    reading_minutes: PositiveFloat = Field(
        default=15, description="A summary or list of a whole document"
    )
    disk_mb: PositiveFloat = Field(
        default=20_000, description="A server's uploads, previews and indexes"
    )
    runs: PositiveInt = Field(default=3, description="One owner's runs under way in the page")
    saved_conversations: PositiveInt = Field(default=1_000, description="One owner's saved entries")
    saved_mb: PositiveFloat = Field(default=2_000, description="One owner's saved text and files")
    saved_total_mb: PositiveFloat = Field(default=20_000, description="Everyone's saved work")

    @property
    def file_bytes(self) -> int:
        return int(self.file_mb * 1_000_000)

    @property
    def disk_bytes(self) -> int:
        return int(self.disk_mb * 1_000_000)
