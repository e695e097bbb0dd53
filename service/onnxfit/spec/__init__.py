"""The job spec: one definition for the API, the command line and the trainer."""

from onnxfit.spec.audio import Audio
from onnxfit.spec.base import Classes, Columns
from onnxfit.spec.evaluation import Constant, EvaluationSpec, Preprocess
from onnxfit.spec.fine_tuning import Head, Lora, Pooling, Preserve
from onnxfit.spec.images import Image
from onnxfit.spec.job import JobSpec
from onnxfit.spec.losses import Loss, LossKind, OutputKind
from onnxfit.spec.optimizers import Adagrad, Adam, AdamW, Group, Lbfgs, Optimizer, Penalty, RmsProp, Sgd
from onnxfit.spec.quality import EarlyStopping, Requirement, Validation
from onnxfit.spec.schedules import Plateau, Schedule
from onnxfit.spec.text import Chat, Text, Tokenised, Words
from onnxfit.spec.windows import Window

__all__ = [
    "Adagrad",
    "Adam",
    "AdamW",
    "Audio",
    "Chat",
    "Classes",
    "Columns",
    "Constant",
    "EarlyStopping",
    "EvaluationSpec",
    "Group",
    "Head",
    "Image",
    "JobSpec",
    "Lbfgs",
    "Lora",
    "Loss",
    "LossKind",
    "Optimizer",
    "OutputKind",
    "Penalty",
    "Plateau",
    "Pooling",
    "Preprocess",
    "Preserve",
    "Requirement",
    "RmsProp",
    "Schedule",
    "Sgd",
    "Text",
    "Tokenised",
    "Validation",
    "Window",
    "Words",
]
