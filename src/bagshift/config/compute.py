"""The settings that choose processes and devices. They never change a result."""

from pydantic import Field, PositiveInt

from bagshift.config.keywords import KeywordSettings


class ComputeSettings(KeywordSettings):
    """Where inference and training run."""

    workers: PositiveInt | None = Field(
        default=None,
        description="The number of local processes. By default, one process uses every core.",
    )
    scheduler: str | None = Field(default=None, description="A Dask scheduler's address.")
    device: str = Field(
        default="auto", description="cpu, cuda, cuda:N, or auto for CUDA if it is available."
    )
