"""Whole tapes: what may be recorded, how buffers are shared, and what happens when a step fails."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from onnxfit.runtime.tape.instructions import FusedLoop
from onnxfit.runtime.tape.player import BoundTape, KernelFailed, Ports, Tape, stages_of
from onnxfit.runtime.tape.recorder import NotRecordable, record
from tests.runtime.ops.forms.examples import examples_of
from tests.runtime.ops.forms.node_cases import is_listed
from tests.runtime.ops.test_gradients import FORMS_NOT_TRACEABLE, NOT_TRACEABLE, kinds_except, naming
from tests.runtime.tape.playing import assert_plays_as_torch, play, played, with_gradients

# Each takes two squares. Some give a view, and some write into their first argument or a part of it.
MOVES = [
    lambda x, y: x + y,
    lambda x, y: (x * y).tanh(),
    lambda x, y: x.T,
    lambda x, y: x.clone(),
    lambda x, y: x[:1].expand_as(y) - y,
    lambda x, y: x - y.mean(),
    lambda x, y: x.sin() + y.flip(0),  # these stay with torch
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x.copy_(y * 0.5),
    lambda x, y: x.sin_(),
    lambda x, y: (x[1:].copy_(y[:-1].clone()), x)[1],
    lambda x, y: (x[:, ::2].mul_(-1), y)[1],
    lambda x, y: torch.cat([x[2:], y[:2]]),
    lambda x, y: torch.where(x.double() > 9e9, x, y),
]


@pytest.mark.parametrize(("side", "threads", "programs"), [(3, 1, 60), (47, 1, 120), (520, 1, 15), (520, 2, 15)])
def test_any_mixture_of_views_and_writes_ends_as_in_torch(player, request, side, threads, programs):
    """The sides give single instructions, fused loops, and buffers that are too large for the arena."""
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    for seed in range(programs):

        def program(*squares, seed=seed):
            random, squares = np.random.default_rng(seed), list(squares)
            for _ in range(20):
                x, y = (squares[-1 - min(random.poisson(2), len(squares) - 1)] for _ in range(2))
                squares.append(MOVES[random.integers(len(MOVES))](x, y))
            return [each.clone() for each in squares[-3:]]

        torch.manual_seed(seed)
        assert_plays_as_torch(player, program, *(torch.randn(side, side) for _ in range(3)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", kinds_except(NOT_TRACEABLE))
def test_each_onnx_operator_and_its_gradient_play_as_they_run(player, kind):
    for example in examples_of(kind, most=3):
        if is_listed(example.name, FORMS_NOT_TRACEABLE):
            continue
        leaves, structure = tree_flatten(example.tensors())

        def function(*tensors, run=example.function(), structure=structure):  # noqa: B008
            return run(tree_unflatten(list(tensors), structure))

        with naming(example):
            assert_plays_as_torch(player, with_gradients(function), *leaves, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "reading",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: (x * 2).tolist(),
        lambda x: x.detach().numpy(),
        lambda x: np.asarray(x),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.new_empty(0).resize_(3),
    ],
)
def test_a_function_that_depends_on_the_numbers_is_refused(reading):
    x = torch.ones(3)
    with pytest.raises(NotRecordable):
        record(lambda: reading(x), [x])


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x: torch.view_as_complex(x).conj() * 2,
        lambda x: torch.view_as_complex(x).conj().imag.clone(),
        torch.inference_mode()(lambda x: x.clone().T.reshape(-1)),
    ],
)
def test_work_that_a_view_hides_is_refused(hidden):
    x = torch.ones(3, 2)
    with pytest.raises(NotRecordable):
        record(lambda: hidden(x), [x])


def test_a_backward_pass_that_someone_else_wrote_is_refused():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: torch.from_numpy(2 * gradient.numpy()))

    x = torch.ones(3)
    with pytest.raises(NotRecordable, match="Doubled"):
        record(lambda: with_gradients(lambda leaf: Doubled.apply(leaf) * leaf)(x), [x])


def test_a_constant_may_be_read_but_not_changed():
    x, constant = torch.ones(3), torch.tensor([2.0])

    assert record(lambda: x.mul_(constant.item() + constant.tolist()[0]), [x])
    with pytest.raises(NotRecordable):
        record(lambda: constant.add_(x[:1]), [x])
    assert (x.tolist(), constant.tolist()) == ([1, 1, 1], [2])


def test_recording_leaves_running_statistics_alone_and_keeps_no_temporary():
    x, mean, variance, temporaries = torch.randn(4, 3), torch.zeros(3), torch.ones(3), []

    def normalise():
        temporaries.append(weakref.ref(torch.nn.functional.batch_norm(x, mean, variance, training=True)))
        assert temporaries[0]() is None

    record(normalise, [x, mean, variance])

    assert (mean.tolist(), variance.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_an_update_of_a_large_weight_is_one_pass_with_no_large_temporary(player):
    weight, gradient, mean = (torch.randn(600, 600) for _ in range(3))

    def update():
        new_mean = 0.9 * mean + 0.1 * gradient
        weight.copy_(weight - 0.01 * new_mean / (gradient * gradient + 1e-8).sqrt())
        mean.copy_(new_mean)

    stages = stages_of(update, [weight, gradient, mean])
    assembly = Tape(player, stages).assembly

    assert [type(stage) for stage in stages] == [FusedLoop]
    assert (assembly.arena.nbytes, assembly.interludes) == (0, [])


def test_each_step_gets_its_rows_and_gives_its_result(player):
    batch, factor, total, announced = torch.zeros(2, 3), torch.zeros(()), torch.zeros(3), []
    column, places = np.arange(40, dtype=np.float32).reshape(8, 5), np.array([[7, 0], [3, 3], [1, 6]])
    arguments, factors = [batch, factor, total], np.float32([[1], [2], [5]])
    tape = Tape(player, stages_of(lambda: total.add_(factor * batch.sum(0)), arguments))

    results = BoundTape(tape, arguments, Ports([batch], factor, total)).play(
        [column], places, factors, announced.append
    )

    np.testing.assert_array_equal(results, (factors * column[places, :3].sum(1)).cumsum(0))
    assert announced == [0, 1, 2]


@pytest.mark.parametrize("index", [-51, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["by a kernel", "by torch"])
@pytest.mark.parametrize(
    "use",
    [
        lambda table, at: table.index_select(0, at),
        lambda table, at: table[at],
        lambda table, at: table.index_add(0, at, table[:2]),
        lambda table, at: table.index_put((at,), table[:2]),
    ],
)
def test_an_index_outside_its_table_is_refused(player, use, dtype, index):
    table, within = torch.zeros(50, 2, dtype=dtype), torch.tensor([3, 4])
    result = use(table, within)
    tape = Tape(player, stages_of(lambda: result.copy_(use(table, within)), [table, within, result]))

    with pytest.raises(KernelFailed, match=r"out of|index"):
        play(tape, [table, torch.tensor([3, index]), result])


def test_an_exception_in_python_passes_through_and_the_processor_is_left_as_it_was(player):
    x = torch.ones(2)
    tape = Tape(player, stages_of(lambda: x.mul_(2), [x]))

    def interrupt(step):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(tape, [x], 5, interrupt)

    assert x.tolist() == [4, 4]
    assert np.float32(1e-38) / np.float32(16) > 0


def test_a_draw_that_nothing_reads_is_still_made(player):
    def second_draw(x):
        torch.rand_like(x)
        return torch.rand_like(x)

    x, result = torch.zeros(4), torch.zeros(4)
    tape = Tape(player, stages_of(lambda: result.copy_(second_draw(x)), [x, result]))
    play(tape, [x, result], before_step=torch.manual_seed)

    torch.manual_seed(0)
    assert torch.equal(result, second_draw(x))


def test_large_layers_and_other_types_stay_with_torch(player):
    _, left = played(player, lambda x: ((x @ x).softmax(1).relu(), x[0].bfloat16() * 2), [torch.randn(300, 300)])

    assert left >= {"mm", "_softmax", "mul"}
    assert "relu" not in left
