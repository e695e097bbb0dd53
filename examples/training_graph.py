"""onnxcustom's tutorial on one training graph: the model computes its own loss, and plain SGD minimises that."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

import numpy as np
import onnx
import onnxruntime
from _models import SEED_NOTE, TUTORIAL_SPEC, tensor, tutorial_data, tutorial_network
from _service import service
from onnx import helper
from skl2onnx import to_onnx
from sklearn.metrics import mean_squared_error

SPEC = TUTORIAL_SPEC | {
    "losses": [{"kind": "output", "output": "loss"}],
    "optimizer": {"kind": "sgd", "learning_rate": 5e-4},
    "epochs": 200,
}


def append_loss(model: onnx.ModelProto) -> bytes:
    """Adds the input `label` and the output `loss`, the mean squared error."""
    graph = model.graph
    graph.input.append(tensor("label", np.float32, 1))
    graph.node.append(helper.make_node("Sub", [graph.output[0].name, "label"], ["error"]))
    graph.node.append(helper.make_node("Mul", ["error", "error"], ["squared_error"]))
    graph.node.append(helper.make_node("ReduceMean", ["squared_error"], ["loss"], keepdims=0))
    graph.output.append(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    return model.SerializeToString()


def main() -> None:
    features, target = tutorial_data()
    network = tutorial_network(features, target, epochs=1)  # only its layout matters: the job draws new weights
    columns = {"X": features, "label": target[:, None]}
    with service() as client:
        fitted = client.fit(append_loss(to_onnx(network, features[:1])), columns, **SPEC)
    curve = fitted.curves["train/loss"].value

    print("\nMean squared error, from the first epoch to the last:")
    print(f"  plain SGD  {curve[0]:,.0f} to {curve[-1]:.3f}   published: 10,357 to 0.065")
    print(SEED_NOTE)

    predicted, loss = onnxruntime.InferenceSession(fitted.model.SerializeToString()).run(None, columns)
    print("\nThe retrained file in onnxruntime:")
    print(f"  the graph's loss    {loss:.6f}")
    print(f"  scikit-learn's MSE  {mean_squared_error(target, predicted):.6f}")


if __name__ == "__main__":
    main()
