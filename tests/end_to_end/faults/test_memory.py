"""A job that has had the memory to train has the memory to end."""

import threading

import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxfit.processes.child import Child, Limits, Returned
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import Train
from tests import models

MEGABYTES = 64
SGD = {"optimizer": {"kind": "sgd", "learning_rate": 1e-9}, "epochs": 2}


def large(form):
    model = models.mlp((10, 2048, 2048, 2048, 2048, 2048, 1))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) / np.float32(20), tensor.name))
    if form == "constants":
        nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
        nodes += model.graph.node
        del model.graph.initializer[:], model.graph.node[:]
        model.graph.node.extend(nodes)
    return model


@pytest.mark.parametrize(
    ("form", "spec"),
    [
        ("initializers", SGD | {"train": ["W5"]}),
        pytest.param("constants", SGD, marks=pytest.mark.slow),
        pytest.param("initializers", {"train": ["W5"]}, marks=pytest.mark.slow),
    ],
)
def test_writing_and_checking_the_result_takes_no_more_memory_than_the_job_has_taken(bench, forking, form, spec):
    def watch():
        while not has_ended.wait(0.002):
            memory = child._handle.memory_info()
            peaks[-1] = max(peaks[-1], (memory.rss - memory.shared) / 2**20)

    checked = bench.check(large(form), models.regression(64), **spec).spec
    assignment = Assignment(checked, bench.files, None, "cpu", 1, 600, bench.cache_dir)
    peaks, has_ended = [0], threading.Event()
    limits = Limits(600, 2**40, "ONNXFIT_JOB", 1)
    with Child(Train(assignment, bench.scratch()), limits) as child:
        (watcher := threading.Thread(target=watch)).start()
        while not isinstance(message := child.poll(), Returned):
            if message and message.checkpoint:
                peaks.append(0)
        has_ended.set()
        watcher.join()

    until_the_last_step, afterwards = peaks
    assert 0 < afterwards < until_the_last_step + MEGABYTES / 4
