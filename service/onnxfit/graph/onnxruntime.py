"""onnxruntime sessions, for a whole model or for one node."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, ValueInfoProto, helper

from onnxfit.graph.ir import Node

_SEED = 1
_IR_VERSION = 10  # has every type that a node may be given, and every supported onnxruntime loads it


def open_session(model: bytes, threads: int = 1, folder: Path | None = None) -> onnxruntime.InferenceSession:
    """Open a CPU session that runs the model exactly as it is written, with a fixed seed and little memory.

    Its external tensors are mapped from the files in `folder`.
    """
    # With a fixed seed, random operators give the same values on every run, and so before and after training.
    onnxruntime.set_seed(_SEED)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # only fatal errors
    # The file is measured as it is written. Fusions approximate, and with prepacking they copy every weight.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    # A file's metadata may hold options for its session, such as a path to write to. They are never read.
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model, options, providers, read_config_from_model=0, enable_fallback=0)


class NodeRunner:
    """Runs one node. Its session is made on the first call, when the types of the inputs are known."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.session: onnxruntime.InferenceSession | None = None

    def run(self, inputs: list[Any]) -> list[Any]:
        feeds = {name: value for name, value in zip(self.node.inputs, inputs, strict=True) if name}
        self.session = self.session or self._open(feeds)
        results = iter(self.session.run(None, {name: _as_feed(value) for name, value in feeds.items()}))
        return [next(results) if name else None for name in self.node.outputs]

    def _open(self, feeds: dict[str, Any]) -> onnxruntime.InferenceSession:
        node = self.node
        inputs = [_value_info(name, value) for name, value in feeds.items()]
        outputs = [ValueInfoProto(name=name) for name in node.outputs if name]
        opsets = [helper.make_opsetid(*entry) for entry in ({"": 17} | {node.domain: node.opset}).items()]
        graph = helper.make_graph([node.to_proto()], "node", inputs, outputs)
        return open_session(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _value_info(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _as_feed(value: Any) -> Any:
    return value if isinstance(value, list) else np.asarray(value, order="C")
