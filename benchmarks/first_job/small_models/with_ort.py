"""onnxruntime-training, from making its artefacts to writing the model. It runs in that package's own environment."""

import onnxruntime

from benchmarks.peers.contestants.ort_training import api, train_epoch, write_artifacts


def train(workload, case, result):
    write_artifacts(case, result)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # which is quickest for steps of this size
    state = api.CheckpointState.load_checkpoint(result / "checkpoint")
    module = api.Module(result / "training_model.onnx", state, result / "eval_model.onnx", session_options=settings)
    optimizer = api.Optimizer(result / "optimizer_model.onnx", module)
    data = case.data()
    columns = [data.get(name, data["target"]) for name in module.input_names()]
    for epoch in workload.epochs:
        optimizer.set_learning_rate(workload.loss_weight * workload.rate(epoch))  # its losses have no weight
        train_epoch(module, optimizer, columns, workload.recipe.batches(epoch))
    module.export_model_for_inferencing(result / "model.onnx", [f"sum{len(workload.layers) - 1}"])
