"""Lists a model's weights, each with its role and with the guess whether it is a constant after all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxfit.graph.estimators.naive_bayes import category_tables, find_naive_bayes
from onnxfit.graph.ir import SVMS, TREES, Node, Program, once_per_program
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import Role, is_quantised, role_of
from onnxfit.graph.stored import StoredValue, is_float
from onnxfit.graph.weights import constants
from onnxfit.graph.weights.neighbours import STORED_ROWS, stored_rows
from onnxfit.graph.weights.places import LOOKUPS, GraphContext, LayerOrder
from onnxfit.graph.weights.uses import Use, UseFinder

SHARED = "the file stores it once for both a weight and a setting or statistic"
_LAYER_ROLES = (Role.MATRIX, Role.BIAS, Role.SCALE)


@dataclass(frozen=True)
class Weight:
    """A stored tensor that a gradient could change."""

    name: str
    stored: StoredValue
    role: Role
    uses: list[Use]
    aliases: list[str]  # the names of the nodes that read it, in dotted form
    fixed_because: str | None  # a guess that it is a constant after all, which a spec may overrule
    # Gradient steps would break a constraint on its numbers, such as a sum of 1 or a variance above 0.
    needs_solver: bool = False


def find_weights(program: Program, survey: Mapping[str, str] | None = None) -> dict[str, Weight]:
    """Return every tensor that could be trained, by name. Those that look like constants have `fixed_because` set.

    `survey` is what `survey_weights` gave for this model, if that is at hand.
    """
    if survey is None:
        survey = survey_weights(program)
    weights = dict(_candidates(program))
    for name in survey.keys() & weights.keys():
        weights[name] = replace(weights[name], fixed_because=survey[name])

    estimators = [node for node in program.graph.walk() if node.op_type in (*TREES, *SVMS)]
    for_the_solver = {name for node in estimators for name in node.inputs[1:]}
    for_the_solver.update(category_tables(program), *(classifier.weights for classifier in find_naive_bayes(program)))
    for name in for_the_solver & weights.keys():
        weights[name] = replace(weights[name], fixed_because=None, needs_solver=True)
    return weights


def survey_weights(program: Program) -> dict[str, str]:
    """Look at the numbers and the place of each candidate. Returns why, for each that is taken for a constant."""
    context = GraphContext(program)
    weights = _candidates(program)
    matrices = [weight for weight in weights.values() if weight.role is Role.MATRIX]
    others = [weight for weight in weights.values() if weight.role is not Role.MATRIX]
    bayes = find_naive_bayes(program)
    without_matrix = [*filter(is_quantised, program.graph.walk()), *_frozen_layers(program), *(b.last for b in bayes)]

    # The matrices come first, since the others are classified by where they lie among those that were learned.
    products = [node for node in _nodes_of(matrices) if node not in context.front_end or node.op_type in LOOKUPS]
    layers = LayerOrder(program, [*products, *without_matrix])
    reasons = _classify_matrices(matrices, context, layers, has_other_layers=bool(without_matrix))
    learned = [weight for weight in matrices if not reasons[weight.name]]
    scales = [weight for weight in others if weight.role is Role.SCALE]
    layers = LayerOrder(program, [*_nodes_of([*learned, *scales]), *without_matrix])
    fixed_filters = set(_nodes_of([weight for weight in matrices if reasons[weight.name]])) - layers.nodes
    for weight in others:
        if all(use.node in fixed_filters for use in weight.uses):
            reasons[weight.name] = "it belongs to a fixed filter"
        else:
            by_place = constants.by_place(weight.stored, weight.uses, context, layers)
            reasons[weight.name] = by_place or constants.operand(weight.stored, weight.uses, context, layers)

    if not layers.nodes and all(reasons.values()):
        # With no layer anywhere, a model such as `a * x + b` has nothing else that could be its weights.
        for weight in others:
            reasons[weight.name] = constants.by_place(weight.stored, weight.uses, context, layers)
    reasons |= dict.fromkeys(stored_rows(program), STORED_ROWS)
    return {name: reason for name, reason in reasons.items() if reason}


def statistics_of(program: Program, node: Node) -> list[str]:
    """Return a BatchNormalization's stored mean and variance, or nothing if they are computed, shared or quantised."""
    names = [program.origin(name) for name in node.inputs[3:5]]
    finder = UseFinder(program)
    if not all(name in program.stored and program.stored[name].writable for name in names):
        return []
    if any(isinstance(program.stored[name], StoredQuantised) for name in names):
        return []
    layers: set[tuple[str, ...]] = set()
    for position, name in enumerate(names, start=3):
        uses, _ = finder.follow(name)
        if not all(use.role is Role.STATISTIC and use.position == position for use in uses):
            return []
        layers.update(tuple(use.node.inputs[1:5]) for use in uses)
    # One layer may be called twice, but an exporter may also merge equal tensors of different layers.
    return names if len(layers) == 1 else []


@once_per_program
def _candidates(program: Program) -> dict[str, Weight]:
    """Return every stored float tensor, except those that serve only as settings or statistics."""
    finder, context = UseFinder(program), GraphContext(program)
    candidates = {}
    for name, stored in program.stored.items():
        if not (stored.writable and is_float(stored.dtype) and all(stored.shape)):
            continue
        uses, passed = finder.follow(name)
        roles = {use.role for use in uses}
        shared = not roles.isdisjoint((Role.SETTING, Role.STATISTIC))
        if not uses or (shared and roles.isdisjoint(_LAYER_ROLES)):
            continue
        nodes = [*passed, *(use.node for use in uses)]
        aliases = list(dict.fromkeys(node.name.strip("/").replace("/", ".") for node in nodes if node.name))
        candidates[name] = Weight(name, stored, _role(uses, context), uses, aliases, SHARED if shared else None)
    return candidates


def _role(uses: list[Use], context: GraphContext) -> Role:
    for role in _LAYER_ROLES:
        if any(use.role is role for use in uses):
            return role
    if any(context.layer_biased_by(use) for use in uses):
        return Role.BIAS
    return Role.UNCLEAR


def _classify_matrices(
    matrices: list[Weight], context: GraphContext, layers: LayerOrder, has_other_layers: bool
) -> dict[str, str | None]:
    """Return, for each matrix, why it is taken for a constant, or None."""
    by_place = {weight.name: constants.by_place(weight.stored, weight.uses, context, layers) for weight in matrices}
    doubtful = [weight for weight in matrices if not by_place[weight.name]]
    if len(doubtful) == 1 and not has_other_layers:
        return by_place  # with no other, this one is the model, and a table of gigabytes need not be read
    by_values = {weight.name: constants.matrix(weight.stored, weight.uses, context, layers) for weight in doubtful}
    if all(by_values.values()) and not has_other_layers:
        return by_place  # some must be the model's weights, so all are hand-written initial values
    return by_place | by_values


def _frozen_layers(program: Program) -> list[Node]:
    """Return the nodes that take a quantised matrix which cannot be written, and so is no candidate."""
    tensors = [name for name, each in program.stored.items() if isinstance(each, StoredQuantised) and not each.writable]
    return [
        node for name in tensors for node, at in program.consumers.get(name, ()) if role_of(node, at) is Role.MATRIX
    ]


def _nodes_of(weights: list[Weight]) -> list[Node]:
    return [use.node for weight in weights for use in weight.uses]
