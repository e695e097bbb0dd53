"""Every setting, each read from the variable `ONNXFIT_<NAME>`. docs/settings.md is generated from them."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from onnxfit.system.cgroups import usable_memory
from onnxfit.system.model_limits import ModelLimits
from onnxfit.system.upload_limits import DEFAULT_MAX_UNPACKED_SIZE

Size = Annotated[ByteSize, Field(gt=0)]


def _most_of_the_memory() -> ByteSize:
    return ByteSize(usable_memory() * 0.9)


class Settings(BaseSettings):
    """The settings of the API and the workers. Each attribute's docstring is its description in the manual."""

    model_config = SettingsConfigDict(
        env_prefix="ONNXFIT_", env_ignore_empty=True, allow_inf_nan=False, frozen=True, use_attribute_docstrings=True
    )

    data_dir: Path = Path("onnxfit-data")
    """The folder for the database, the storage and the cache, unless they are set separately. Default:
    `./onnxfit-data`."""
    database_url: str | None = None
    """The database: `sqlite:///PATH`, or `postgresql://USER:PASSWORD@HOST/DATABASE` with the `postgres`
    [extra](quickstart.md#install). SQLite serves one machine only. Default: SQLite, in `onnxfit.db`."""
    storage_url: str | None = None
    """Where models, datasets and checkpoints are stored, by content hash: a path, `file:///PATH`, or
    `s3://BUCKET/PREFIX` with the `s3` extra ([object storage](operations.md#object-storage)). Uploads in progress are
    kept in that folder, or with a bucket in the data directory. Default: `storage/`."""
    storage_seconds: PositiveFloat = 10
    """The time limit of a call to the bucket, with as much again for each 2 MiB that the call may carry. Past that, the
    storage counts as unavailable."""
    file_cache_size: Size = ByteSize(20 * 2**30)
    """The size limit of the local copies of a bucket's files, in the data directory's `storage/cache/`. The least
    recently used are evicted first."""
    cache_dir: Path | None = None
    """The folder for [compiled code](performance.md#the-c-compiler). Jobs run the code in it, so let no one else
    write there. It can be deleted while no job runs. Default: `cache/`."""
    cache_size: Size = ByteSize(2 * 2**30)
    """The size limit of that cache. The least recently used code is evicted first."""

    host: str = "127.0.0.1"
    """The address to listen on. Any address but loopback needs [keys](access.md)."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The port to listen on."""
    require_keys: bool = False
    """Whether keys are required on loopback too. Set it behind a proxy, or on a machine with other users."""
    stall_seconds: PositiveFloat = 60
    """How long a client may stall, in sending its request or in reading the response, before it is dropped."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """The log's format, for workers too: `json`, `text`, or `auto` for text on a terminal and JSON elsewhere."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged: `debug`, `info`, `warning` or `error`."""

    project_storage: Size = ByteSize(2**40)
    """The storage quota of one project. Its models, datasets and checkpoints each count at their full size. Past the
    quota, uploads and new jobs are refused; accepted jobs still finish."""
    project_queue: PositiveInt = 100_000
    """The most unfinished jobs that one project may have."""
    max_upload_size: Size = ByteSize(32 * 2**30)
    """The largest request body."""
    max_unpacked_size: Size = ByteSize(DEFAULT_MAX_UNPACKED_SIZE)
    """The largest size of a dataset once it is unpacked (gzip, a workbook, Parquet, an archive), and as stored
    columns."""
    max_predict_size: Size = ByteSize(64 * 2**20)
    """The largest request to `predict`, and its largest response."""
    max_nodes: PositiveInt = ModelLimits.max_nodes
    """The most nodes that a model may have, counting its subgraphs, and with its functions expanded."""
    max_nesting: Annotated[int, Field(ge=1, le=100)] = ModelLimits.max_nesting
    """How deeply subgraphs and functions may be nested."""
    max_tensor_size: Size = ByteSize(ModelLimits.max_tensor_size)
    """The largest tensor that a model may hold or declare."""
    max_loop_trips: PositiveInt = ModelLimits.max_loop_trips
    """The most iterations of a `Loop`."""
    task_processes: PositiveInt = 4
    """How many child processes read uploads, check specs, draw graphs and predict at once. Further requests wait their
    turn."""
    task_seconds: PositiveFloat = 600
    """The time limit of each of those processes."""
    task_memory: Size = Field(default_factory=_most_of_the_memory)
    """The memory limit of each of those processes. Default: 90% of the machine's or the container's."""
    job_seconds: PositiveFloat | None = None
    """The time limit of one attempt at a job. A job that exceeds it fails without a retry."""
    job_memory: Size = Field(default_factory=_most_of_the_memory)
    """The memory limit of a job. Default: 90% of the machine's or the container's."""

    workers: NonNegativeInt = 1
    """The number of workers embedded in `serve`. Each runs one job at a time."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda:\d{1,3})$")] = "auto"
    """The devices that a worker offers: `auto` for all that are present, `cuda:N` for that one and the CPU, or `cpu`
    for only the CPU."""
    worker_per_gpu: bool = False
    """Whether the workers are started once for each GPU, each with that GPU alone, as with `--per-gpu`."""
    max_replicas: PositiveInt | None = None
    """The most [replicas](scaling.md#one-job-on-many-devices) that a worker starts for a job on CPUs. With Ray the
    default is the cluster's CPUs, and this can only lower it. Default: the worker's cores, and at least 4."""
    ray_address: str | None = None
    """`HOST:PORT` of a Ray cluster's head, with the `ray` [extra](quickstart.md#install). Jobs with several replicas
    then run on that cluster, and the worker must run on one of its nodes. The token comes from Ray's own
    `RAY_AUTH_TOKEN` or `RAY_AUTH_TOKEN_PATH`, with `RAY_AUTH_MODE=token`."""
    threads: PositiveInt | None = None
    """CPU threads for each job, and for each of the API's child processes, which otherwise may use every core. Default:
    the worker's [share of the cores](#sharing-a-machine)."""
    checkpoint_seconds: PositiveFloat = 60
    """The time between checkpoints, and so the most work that a crash costs."""
    report_seconds: PositiveFloat = 0.2
    """The time between a job's progress reports, and between its checks for a cancel. An idle worker polls for a job
    this often, but at most twice a second. Curves keep every point. Raise it for [hundreds of
    workers](scaling.md#at-1000-workers)."""
    lease_seconds: PositiveFloat = 30
    """The length of a worker's lease: how long a silent worker keeps its job. A worker renews it four times in that
    span."""
    retries: NonNegativeInt = 3
    """How many times a job is retried after its process or its worker died. The count is reset whenever the job reaches
    a later checkpoint."""
    stop_seconds: PositiveFloat = 15
    """How long a job has to write its checkpoint after a cancel or SIGTERM, before it is killed. After SIGTERM,
    requests have a third of this time to finish, and the whole process has this time plus 10 s."""
    hang_seconds: PositiveFloat = 1800
    """How long a job may give no sign of progress before it is killed and retried."""

    @field_validator("storage_url")
    @classmethod
    def _is_local_or_a_bucket(cls, url: str | None) -> str | None:
        if url and url.startswith("s3:"):
            if not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]+(/(?!\.+(/|$))[\w.=+-]+)*/?", url, re.ASCII):
                raise ValueError(
                    "give s3://BUCKET or s3://BUCKET/PREFIX, in letters, digits and ._=+-; the server and the "
                    "credentials go in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
        elif url and "://" in url and not url.startswith(("file:///", "file://localhost/")):
            raise ValueError("give a path, file:///PATH or s3://BUCKET/PREFIX")
        elif url and url.startswith("file://") and re.search("[?#]", url):
            raise ValueError(f"a ? or # ends the path of this URL at {str(_path_in(url))!r}; give a plain path")
        return url

    @field_validator("ray_address")
    @classmethod
    def _is_a_ray_head(cls, address: str | None) -> str | None:
        if not address:
            return None
        advice = "give HOST:PORT of the head node, as `ray start --address` takes it, and run the worker on a node"
        for scheme, use in {"http://": "dashboard", "https://": "dashboard", "ray://": "client"}.items():
            if address.startswith(scheme):
                raise ValueError(f"{scheme} is for Ray's {use}; {advice}")
        parts = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", address)
        if not parts or not 0 < int(parts[1]) < 2**16:
            raise ValueError(advice)
        return address

    @property
    def model_limits(self) -> ModelLimits:
        return ModelLimits(self.max_nodes, self.max_nesting, int(self.max_tensor_size), self.max_loop_trips)

    @property
    def database(self) -> str | Path:
        """The database's URL, or the path of its SQLite file."""
        return self.database_url or _absolute(self.data_dir) / "onnxfit.db"

    @property
    def bucket_url(self) -> str | None:
        """The storage's URL if it is a bucket, and otherwise None."""
        return self.storage_url if self.storage_url and self.storage_url.startswith("s3://") else None

    @property
    def storage_place(self) -> str:
        """Where files are stored, for messages: the bucket's URL, or the folder."""
        return self.bucket_url or str(self.storage_folder)

    @property
    def storage_folder(self) -> Path:
        """The local storage folder. With a bucket, it holds only this machine's scratch folders and cached copies."""
        if not self.storage_url or self.bucket_url:
            return _absolute(self.data_dir) / "storage"
        is_url = self.storage_url.startswith("file://")
        return _absolute(_path_in(self.storage_url) if is_url else Path(self.storage_url))

    @property
    def cache_folder(self) -> Path:
        return _absolute(self.cache_dir or self.data_dir / "cache")


def _path_in(file_url: str) -> Path:
    return Path(unquote(urlsplit(file_url).path, errors="surrogateescape"))


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()
