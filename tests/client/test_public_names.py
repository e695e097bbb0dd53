"""Programs rely on these names and parameters. Add to them, and change none."""

import inspect
import subprocess
import sys

import pytest

import onnxfit

ERRORS = "Conflict Forbidden InvalidInput JobFailed NotFound OnnxfitError QueueFull TooLarge Unauthorized Unavailable"
OTHERS = (
    "JobPlan Client ContactSheet Curve Dataset Evaluation Event Fitted Job JobSpec Model Notice Plot Preview Result "
    "Scores fit"
)
METHODS = {
    "cancel": "job",
    "close": "",
    "compare": "jobs",
    "curves": "job per max_points earlier",
    "dataset": "dataset",
    "datasets": "",
    "delete": "item",
    "download": "source path",
    "evaluate": "model data tokenizer upload_options spec",
    "events": "job",
    "fit": "model data validation_data preserve_data tokenizer upload_options spec",
    "graph": "job name",
    "images": "data model augmented part start limit upload_options spec",
    "job": "job wait",
    "job_images": "job min_score start limit",
    "jobs": "status",
    "lineage": "model",
    "local": "data_dir progress",
    "log": "job",
    "model": "model",
    "models": "",
    "plan": "model data validation_data preserve_data tokenizer upload_options spec",
    "plot": "job per",
    "predict": "model inputs",
    "preview": "dataset rows",
    "submit": "model data validation_data preserve_data tokenizer upload_options spec",
    "upload_dataset": "data name upload_options",
    "upload_model": "model name tokenizer external_data config preprocessor_config parts",
    "wait": "job timeout",
}


def parameters(function):
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


def public(kind):
    return {name for name in (*dir(kind), *getattr(kind, "__annotations__", ())) if not name.startswith("_")}


def test_package_exports_exactly_these_names():
    assert sorted(onnxfit.__all__) == sorted(f"{ERRORS} {OTHERS}".split())
    assert all(getattr(onnxfit, name).__name__ == name for name in onnxfit.__all__)
    assert all(issubclass(getattr(onnxfit, name), onnxfit.OnnxfitError) for name in ERRORS.split())
    with pytest.raises(AttributeError, match="no attribute 'Clients'"):
        onnxfit.Clients  # noqa: B018


def test_client_has_exactly_these_methods_and_documents_each():
    assert public(onnxfit.Client) == {*METHODS, "url"}
    assert {name: parameters(getattr(onnxfit.Client, name)) for name in METHODS} == METHODS
    assert all(getattr(onnxfit.Client, name).__doc__ for name in METHODS)
    assert parameters(onnxfit.Client) == "url key progress timeout retry_seconds"
    assert parameters(onnxfit.fit) == "model data validation_data preserve_data tokenizer upload_options progress spec"


def test_results_have_exactly_these_attributes():
    assert public(onnxfit.Fitted) == {"model", "save", "before", "after", "result", "warnings", "curves", "plot", "job"}
    assert public(onnxfit.Plot) == {"svg", "save"}
    assert public(onnxfit.ContactSheet) == {"png", "save"}


def test_importing_every_public_name_loads_no_heavy_library():
    heavy = {"torch", "onnx", "onnxruntime", "numpy", "pyarrow", "sqlalchemy", "fastapi"}
    program = f"from onnxfit import *; import sys; print(sorted({heavy} & sys.modules.keys()))"

    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
