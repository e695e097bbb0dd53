"""The jobs of a chaos run, and how each ends when nothing disturbs it."""

import hashlib
from dataclasses import dataclass, field
from itertools import cycle

from tests import models
from tests.jobs import Job
from tests.models import node, random

_ROWS = 203  # no batch size divides it
_ADAM = {"learning_rate": 0.01}


def _network(outputs):
    statistics = {"scale": 1 + random(3, 8), "shift": random(4, 8), "mean": random(5, 8), "var": 1 + random(6, 8) ** 2}
    nodes = [
        node("MatMul", ["X", "first"], ["product"]),
        node("BatchNormalization", ["product", *statistics], ["normal"]),
        node("Tanh", ["normal"], ["hidden"]),
        node("Dropout", ["hidden"], ["dropped"]),
        node("MatMul", ["dropped", "last"], ["output"]),
    ]
    stored = {"first": random(1, 10, 8), "last": random(2, 8, outputs), **statistics}
    return models.model_of(nodes, {"X": ["N", 10]}, {"output": ["N", outputs]}, stored)


UPLOADS = {
    "regression": (_network(1), models.regression(_ROWS)),
    "classification": (_network(3), models.classification(_ROWS)),
}
_WATCHED = {"validation": {"fraction": 0.2}, "early_stopping": {"patience": 15}}
_KINDS = [
    ("regression", {"optimizer": {"kind": "sgd", "momentum": 0.9}, "init": "glorot"}),
    ("classification", {"optimizer": _ADAM, "schedule": {"kind": "plateau", "patience": 3}, **_WATCHED}),
    ("classification", {"lora": {"match": ["first"], "rank": 2}, "head": {}}),
    ("regression", {"optimizer": {"kind": "adamw"}, "batch_size": 4, "accumulation": 2, "penalty": {"l1": 0.001}}),
    ("regression", {"optimizer": _ADAM | {"kind": "rmsprop"}, "clip_norm": 1, "freeze": ["scale", "shift"]}),
]


@dataclass
class Recipe:
    upload: str
    spec: dict
    ending: dict | None = None  # of an undisturbed run


def recipes(chance, count, epochs):
    """Every one has dropout and shuffles its rows. Every other one is compiled."""
    common = {"epochs": epochs, "batch_size": 8, "shuffle": True, "device": "cpu"}
    chosen = zip(range(count), cycle(_KINDS), cycle(["auto", "off"]))
    return [
        Recipe(upload, common | spec | {"compile": mode, "seed": chance.randrange(2**32)})
        for _, (upload, spec), mode in chosen
    ]


def ending(job, model, curves):
    """All that a kill must not change, from what the API gives."""
    return {
        "model": hashlib.sha256(model).hexdigest(),
        "curves": curves,
        "result": _without(job["result"], "model_id"),
        "spec": _without(job["spec"], "model_id", "dataset_id", "name"),
        "progress": _without(job["progress"], "samples_per_second", "eta_seconds", "loss"),
        "warnings": {each["code"]: each["detail"] for each in job["warnings"]},
        "rows": [rank["rows"] for rank in job["ranks"]],
    }


def undisturbed_ending(bench, recipe):
    """In this process, so that no queue, store or checkpoint has a part in it."""
    checked = bench.check(*UPLOADS[recipe.upload], **recipe.spec)
    job = bench.attempt(_CalmJob(checked.spec, {each.code: each.detail for each in checked.warnings}))
    assert job.progress.compiled == (recipe.spec["compile"] == "auto"), job.warnings
    shown = {name: getattr(job, name).model_dump(mode="json") for name in ("result", "spec", "progress")}
    shown["warnings"] = [{"code": code, "detail": detail} for code, detail in job.warnings.items()]
    return ending(shown | {"ranks": [{"rows": job.rows}]}, job.path.read_bytes(), job.points)


@dataclass
class _CalmJob(Job):
    rows: int = 0
    points: dict = field(default_factory=lambda: {"epoch": {}, "step": {}})

    def send(self, report):
        super().send(report)
        self.rows = report.rows_trained or self.rows
        for points in report.curves:
            curve = self.points[points.per].setdefault(points.name, {"epoch": [], "step": [], "value": []})
            for column, numbers in curve.items():
                numbers += getattr(points, column).tolist()


def _without(record, *names):
    return {name: each for name, each in record.items() if name not in names}
