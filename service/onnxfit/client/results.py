"""A job's outcome for a Python caller: the model with its scores and curves, or an error."""

import html
import os
import shutil
import zipfile
from base64 import b64encode
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from onnxfit.client.files import at_the_end_of, named_for, replacing, scratch_folder
from onnxfit.errors import OnnxfitError
from onnxfit.schemas.descriptions import LEADING_SCORES, Notice, Scores
from onnxfit.schemas.resources import Curve, Job, Result

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Plot:
    """A job's curves as a picture, which a notebook shows."""

    svg: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an SVG file."""
        with replacing(Path(path).expanduser()) as file:
            file.write(self.svg.encode())

    def _repr_svg_(self) -> str:
        return self.svg


@dataclass(frozen=True)
class ContactSheet:
    """Images with their boxes, masks or labels as one picture, which a notebook shows."""

    png: bytes = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a PNG file."""
        with replacing(Path(path).expanduser()) as file:
            file.write(self.png)

    def _repr_png_(self) -> bytes:
        return self.png


class Fitted:
    """A retrained model, with its scores and training curves."""

    job: Job
    """The job that trained it. Its `spec` holds every choice that was made."""
    result: Result
    """The job's result."""
    warnings: list[Notice]
    """The warnings about the data and about the job."""
    curves: dict[str, Curve]
    """The curves, with a point for each epoch, by name, such as `train/loss`."""
    plot: Plot
    """The curves as a picture."""

    before: Scores | None
    """The loss and each metric of the model that was given, as in `before["accuracy"]`. None with a new head."""
    after: Scores
    """The loss and each metric of the retrained model, on the same rows."""

    def __init__(self, job: Job, warnings: list[Notice], curves: dict[str, Curve], plot: Plot, file: Path) -> None:
        """Take over `file`. It stays on disk for as long as this object lives, since a model may not fit in memory."""
        assert job.result
        self.job = job
        self.result = job.result
        self.warnings = warnings
        self.curves = curves
        self.plot = plot
        self.before, self.after = job.result.before, job.result.after
        folder = mkdtemp(prefix="onnxfit-")
        at_the_end_of(self, lambda: shutil.rmtree(folder, ignore_errors=True))
        self._file = Path(shutil.move(file, folder))

    def __fspath__(self) -> str:
        """Return the model's path, so that a result can be trained or evaluated like any model file."""
        return str(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.job, self.warnings, self.curves, self.plot, self._file.name, self._file.read_bytes())

    @cached_property
    def model(self) -> "ModelProto":
        """The retrained model, with its weights in memory."""
        import onnx

        if self._file.suffix != ".zip":
            return onnx.load(self._file)
        with scratch_folder() as folder, zipfile.ZipFile(self._file) as archive:
            archive.extractall(folder)
            return onnx.load(folder / "model.onnx")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Save the exact file that onnxruntime checked. Returns its path, which gains `.zip` above 2 GB."""
        path = named_for(path, self._file.suffix == ".zip")
        with self._file.open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)
        return path

    def __repr__(self) -> str:
        warned = "".join(f", {each.code}" for each in self.warnings)
        return f"<Fitted: {'; '.join(self._changes())} on {self._rows} rows{warned}>"

    def _repr_html_(self) -> str:
        lines = [f"On the {self._rows} rows: {'; '.join(self._changes())}"]
        lines += [f"Warning: {each.detail}" for each in self.warnings]
        picture = f'<img alt="The curves" src="data:image/svg+xml;base64,{b64encode(self.plot.svg.encode()).decode()}">'
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines) + picture

    @property
    def _rows(self) -> str:
        return self.result.measured_on.replace("_", "-")

    def _changes(self) -> list[str]:
        if not self.before:
            return [f"{name} {figure(value)}" for name, value in leading_first(self.after)]
        return [f"{name} {figure(self.before[name])} to {figure(value)}" for name, value in leading_first(self.after)]


def _unpickled(
    job: Job, warnings: list[Notice], curves: dict[str, Curve], plot: Plot, name: str, file: bytes
) -> Fitted:
    with scratch_folder() as folder:
        (folder / name).write_bytes(file)
        return Fitted(job, warnings, curves, plot, folder / name)


class JobFailed(OnnxfitError):
    """A job failed or was cancelled. `code` and `detail` are those of the `job`'s error, or the code is `cancelled`."""

    def __init__(self, job: Job) -> None:
        if job.error:
            super().__init__(job.error.detail, job.error.code)
        else:
            super().__init__(f"Job {job.id} was cancelled.", "cancelled")
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.job,)


def leading_first(scores: Scores) -> list[tuple[str, float | None]]:
    """List the scores by name, in the order to show them in."""
    leading = {name: scores[name] for name in LEADING_SCORES if name in scores}
    return list((leading | dict(scores)).items())


def figure(value: float | None) -> str:
    """Format a score to four significant digits."""
    return "n/a" if value is None else f"{value:.4g}"
