"""The one table of operators, and the convention that they follow.

An operator is a plain function. The node's inputs arrive by position (None where one is left out), and its attributes
by keyword, with the standard's defaults in the signature. It returns a tensor, a list (one ONNX sequence), or a tuple
(several outputs). It never changes its inputs.

- An input annotated `Ints`, `Floats` or `Number` arrives as Python values. Shapes and axes come this way.
- An input annotated `Raw` arrives as the interpreter holds it, perhaps `Known`, and may be returned so.
- A graph attribute arrives as a `Subgraph`, a tensor attribute as a NumPy array.
- These keywords are filled in for an operator that declares them: `n_outputs`; `used`, which says for each output
  whether anything reads it (one that nothing reads may be None); `training`; and `device`.

A node with an attribute or an input that the signature lacks is refused before anything runs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Protocol, TypeVar, get_args

import onnx
import torch

from onnxfit.errors import listed
from onnxfit.graph.ir import ROUNDING, Node
from onnxfit.runtime.values import Unsupported, Value, to_device, to_number, to_python

Reader = Callable[[Value, torch.device], Any]  # turns an input into the form that an operator takes
OperatorFunction = TypeVar("OperatorFunction", bound=Callable[..., Any])
OperatorSource = Literal["onnxfit", "plugin"]


def _read_list(value: Value, _: torch.device) -> Any:
    numbers = to_python(value)
    if numbers is None or isinstance(numbers, list):
        return numbers
    return [numbers]


def read_number(value: Value, _: torch.device) -> Any:
    return to_number(value)


def read_raw(value: Value, _: torch.device) -> Value:
    return value


Ints = Annotated[list[int], _read_list]
Floats = Annotated[list[float], _read_list]
Number = Annotated[Any, read_number]  # the one element of a tensor; None if it has none
Raw = Annotated[Any, read_raw]
_READERS = (_read_list, read_number, read_raw)
_CONTEXT_KEYWORDS = frozenset({"n_outputs", "used", "training", "device"})


class Subgraph(Protocol):
    """The body of a control-flow node. It takes and gives raw values, and sees those of the graphs around it."""

    def __call__(self, *inputs: Value) -> list[Value]: ...


@dataclass(frozen=True)
class Kernel:
    """An operator's function, with one node's attributes bound to it."""

    function: Callable[..., Any]
    readers: list[Reader]  # one for each input of the node
    context: frozenset[str] = frozenset()  # which of `training` and `device` it takes


@dataclass(frozen=True)
class Operator:
    """One version of an operator: an entry in the registry, which applies from the opset `since`."""

    domain: str
    name: str
    since: int
    fit: Callable[[Node], Kernel]  # raises `Unsupported`
    source: OperatorSource = "onnxfit"
    random: bool = False


_OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def register(entry: Operator) -> None:
    _OPERATORS.setdefault((entry.domain, entry.name), {})[entry.since] = entry


def operator(
    name: str, *, since: int = 1, domain: str = "", random: bool = False
) -> Callable[[OperatorFunction], OperatorFunction]:
    """Register a function as `name`, from opset `since` up to the next one registered."""

    def add(function: OperatorFunction) -> OperatorFunction:
        register(Operator(domain, name, since, partial(_fit, function, inspect.signature(function)), random=random))
        return function

    return add


def operators() -> list[Operator]:
    """List every registered version of every operator that a file may have, by domain, name and opset."""
    entries = [versions for (domain, _), versions in sorted(_OPERATORS.items()) if domain != ROUNDING]
    return [versions[since] for versions in entries for since in sorted(versions)]


def find(node: Node) -> Operator:
    """Look up the newest version of the node's operator that is not above its opset. Raises `Unsupported`."""
    versions = _OPERATORS.get((node.domain, node.op_type), {})
    usable = [since for since in versions if since <= node.opset]
    if not usable:
        raise Unsupported(f"opset {node.opset} of this operator" if versions else "this operator")
    if not node.domain and node.opset > onnx.defs.onnx_opset_version():
        raise Unsupported(f"opset {node.opset}, which is newer than the installed onnx package")
    return versions[max(usable)]


def is_random(node: Node) -> bool:
    """Whether the node's operator is declared to draw random numbers."""
    return any(version.random for version in _OPERATORS.get((node.domain, node.op_type), {}).values())


def may_be_random(node: Node) -> bool:
    """Whether the node may draw random numbers. A plugin's module may, since it does not declare that."""
    versions = _OPERATORS.get((node.domain, node.op_type), {})
    return any(version.random or version.source == "plugin" for version in versions.values())


def is_random_in_inference(node: Node) -> bool:
    """Whether the node draws random numbers outside training too, which Dropout does not."""
    return is_random(node) and "Dropout" not in node.op_type


def _fit(function: Callable[..., Any], signature: inspect.Signature, node: Node) -> Kernel:
    """Bind a node's attributes to an operator's function, and refuse a node that the signature does not cover."""
    parameters = list(signature.parameters.values())
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    if unknown := node.attributes.keys() - (keywords - _CONTEXT_KEYWORDS):
        raise Unsupported(f"the attribute {listed(sorted(unknown))}")
    positional = [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    if positional and positional[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        positional += positional[-1:] * len(node.inputs)
    if any(node.inputs[len(positional) :]):
        raise Unsupported(f"more than {len(positional)} inputs")
    bound = {name: value for name, value in node.attributes.items() if name not in node.subgraphs}
    if "n_outputs" in keywords:
        bound["n_outputs"] = len(node.outputs)
    if "used" in keywords:
        bound["used"] = [bool(name) for name in node.outputs]
    readers = [_reader(parameter.annotation) for parameter in positional[: len(node.inputs)]]
    return Kernel(partial(function, **bound), readers, frozenset(keywords & {"training", "device"}))


def _reader(annotation: Any) -> Reader:
    """Find the reader that a parameter's annotation names. Without one, the input arrives as a tensor."""
    for part in get_args(annotation):
        if any(part is reader for reader in _READERS):
            return part
        if (inner := _reader(part)) is not to_device:  # as in `Ints | None`
            return inner
    return to_device
