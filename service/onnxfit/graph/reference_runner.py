"""Runs the user's file outside torch: in onnxruntime, or in onnx's reference evaluator where that cannot load it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto, ValueInfoProto, inliner

from onnxfit.errors import InvalidModel, first_line
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.limits.counted_loops import stopped_a_loop, with_counted_loops
from onnxfit.graph.limits.declared import too_many_trips
from onnxfit.graph.onnxruntime import open_session
from onnxfit.graph.outputs.readings import Reading, nodes_for, reaches_inside
from onnxfit.graph.protos import external_tensors, import_standard_domain, prune
from onnxfit.graph.quantised.exact_products import make_products_exact
from onnxfit.graph.quantised.rounding import rounds_by_batch
from onnxfit.graph.spans import Span, bring_inside
from onnxfit.graph.stored import Array
from onnxfit.graph.transposed_products import with_transposed_products
from onnxfit.schemas.descriptions import Notice

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun


class ReferenceRunFailed(Exception):
    """The model does not run on these inputs."""


class ReferenceRunner:
    """Runs the user's file in onnxruntime.

    Training in torch is checked and measured against its results.

    It computes `wanted`, which are `Reading`s or any values of the main graph, and runs only the nodes that they need.
    A product with a transposed weight becomes one node, so that onnxruntime does not copy the weight.
    If onnxruntime cannot load the model, onnx's reference evaluator runs it, and `warning` says so.
    """

    def __init__(
        self,
        model: OnnxFile,
        wanted: Sequence[Reading | str],
        threads: int = 1,
        custom_operators: Sequence[type["OpRun"]] = (),
        defaults: Mapping[str, Array] | None = None,
        exact_products: bool = False,
    ) -> None:
        """Load the model. `defaults` has values for the inputs that a caller may leave out.

        With `exact_products`, integer products do not overflow even where this processor's would.
        """
        self.rounds_by_batch = rounds_by_batch(model.as_written)
        self._reopen = partial(
            ReferenceRunner,
            model,
            threads=threads,
            custom_operators=custom_operators,
            defaults=defaults,
            exact_products=exact_products,
        )
        self._wanted = list(wanted)
        self._with_more: dict[tuple[str, ...], ReferenceRunner] = {}
        self.names = list(dict.fromkeys(each if isinstance(each, str) else each.name for each in wanted))
        proto = _working_copy(model, list(dict.fromkeys(wanted)))
        if exact_products:
            make_products_exact(proto, model.as_written)
        declared = {value.name: value for value in model.proto.graph.output}
        del proto.graph.output[:]
        proto.graph.output.extend(declared.get(name) or ValueInfoProto(name=name) for name in self.names)
        prune(proto.graph)
        proto = with_counted_loops(proto)
        self._graph_inputs = {value.name for value in proto.graph.input} - {
            each.name for each in proto.graph.initializer
        }
        self._defaults = dict(defaults or {})
        self.inputs = self._graph_inputs - self._defaults.keys()
        self.warning: Notice | None = None
        self._run: Callable[[None, dict[str, Array]], Any]
        try:
            self._run = open_session(with_transposed_products(proto).SerializeToString(), threads, model.folder).run
        except Exception as refusal:
            self._run = _open_reference_evaluator(proto, model.folder, custom_operators, refusal).run
            self.warning = Notice(
                code="judged_by_reference",
                detail=f"onnxruntime cannot load this model ({first_line(refusal)}), so onnx's reference evaluator "
                "checked and measured it instead.",
            )

    def carrying(self, state: Mapping[str, str]) -> tuple["ReferenceRunner", dict[str, str]]:
        """Return a runner that also gives the new value of each state input that it reads, and those pairs."""
        needed = {name: output for name, output in state.items() if name in self.inputs}
        lacking = tuple(output for output in needed.values() if output not in self.names)
        if not lacking:
            return self, needed
        if lacking not in self._with_more:
            self._with_more[lacking] = self._reopen([*self._wanted, *lacking])
        return self._with_more[lacking].carrying(state)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Return the wanted values by name. Feeds that they do not depend on are ignored."""
        feeds = {**self._defaults, **feeds}
        try:
            results = self._run(None, {name: value for name, value in feeds.items() if name in self._graph_inputs})
        except MemoryError:
            raise
        except Exception as error:
            if stopped_a_loop(error):
                raise too_many_trips("On these inputs, a loop of the model") from None
            raise ReferenceRunFailed(" ".join(str(error).split())[:600]) from error
        return dict(zip(self.names, results, strict=True))


def _working_copy(model: OnnxFile, wanted: list[Reading | str]) -> ModelProto:
    """Copy the model, and add the nodes that compute what is `wanted` and the file lacks."""
    readings = [each for each in wanted if isinstance(each, Reading)]
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    if proto.functions and any(reaches_inside(model.program, reading) for reading in readings):
        proto = inliner.inline_local_functions(proto, convert_version=True)  # what it reads may be inside one
        model = OnnxFile(proto, model.folder)
    added = [node for reading in readings for node in nodes_for(model.program, reading) or ()]
    added = model.float_form.for_the_file(added, [each for each in wanted if isinstance(each, str)])
    proto.graph.node.extend(node.to_proto() for node in added)
    import_standard_domain(proto)
    return proto


def _open_reference_evaluator(
    proto: ModelProto, folder: Path, custom_operators: Sequence[type["OpRun"]], refusal: Exception
) -> "ReferenceEvaluator":
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    try:
        for tensor in external_tensors(proto):
            bring_inside(tensor, Span.of(tensor, folder).read())
        return ReferenceEvaluator(proto, new_ops=list(custom_operators))
    except Exception as error:
        raise InvalidModel(
            f"onnxruntime cannot load the model ({first_line(refusal)}), and neither can onnx's reference evaluator "
            f"({first_line(error)}), so no result could be checked."
        ) from error
