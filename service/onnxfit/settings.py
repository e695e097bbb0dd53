"""Every setting, each read from the variable `ONNXFIT_<NAME>`. docs/settings.md describes them."""

from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from onnxfit.cgroups import usable_memory

Size = Annotated[ByteSize, Field(gt=0)]
DEFAULT_MAX_UNPACKED_SIZE = 64 * 2**30


def _most_of_the_memory() -> ByteSize:
    return ByteSize(usable_memory() * 0.9)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ONNXFIT_", env_ignore_empty=True, allow_inf_nan=False, frozen=True)

    data_dir: Path = Path("onnxfit-data")
    database_url: str | None = None
    storage_url: str | None = None
    cache_dir: Path | None = None
    cache_size: Size = ByteSize(2 * 2**30)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    max_upload_size: Size = ByteSize(32 * 2**30)
    max_unpacked_size: Size = ByteSize(DEFAULT_MAX_UNPACKED_SIZE)
    max_predict_size: Size = ByteSize(64 * 2**20)
    task_processes: PositiveInt = 4
    task_seconds: PositiveFloat = 600
    task_memory: Size = Field(default_factory=_most_of_the_memory)

    workers: NonNegativeInt = 1
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda:\d{1,3})$")] = "auto"
    threads: PositiveInt | None = None
    lease_seconds: PositiveFloat = 30
    checkpoint_seconds: PositiveFloat = 60
    stop_seconds: PositiveFloat = 15
    retries: NonNegativeInt = 3
    job_seconds: PositiveFloat | None = None
    job_memory: Size = Field(default_factory=_most_of_the_memory)

    @field_validator("storage_url")
    @classmethod
    def _is_local(cls, url: str | None) -> str | None:
        if url and "://" in url and not url.startswith(("file:///", "file://localhost/")):
            raise ValueError("only local storage is supported so far; give a path or file:///path")
        return url

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{_absolute(self.data_dir) / 'onnxfit.db'}"

    @property
    def storage_folder(self) -> Path:
        if not self.storage_url:
            return _absolute(self.data_dir) / "storage"
        is_url = self.storage_url.startswith("file://")
        return _absolute(Path(unquote(urlsplit(self.storage_url).path) if is_url else self.storage_url))

    @property
    def cache_folder(self) -> Path:
        return _absolute(self.cache_dir or self.data_dir / "cache")


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()
