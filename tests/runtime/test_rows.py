import pytest
import torch
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from onnxfit.runtime.rows import on_all_rows
from tests.runtime.ops.forms.one_node import floats

GROUPS, STEPS, ROWS, WIDTH = 5, 4, 2, 3


def tensor(*shape):
    return torch.from_numpy(floats(*shape))


class Recurrence:
    """Takes its batch on axis 1 of the sequence and axis 0 of the state, and notes the shapes that it is given."""

    def __init__(self):
        self.calls = []

    def plain(self, sequence, state, weight, absent=None):
        self.calls.append((sequence.shape, state.shape))
        states = (sequence @ weight + state).cumsum(0).tanh()
        return states, states[-1], weight.sum()

    def joined(self, sequence, state, weight):
        return on_all_rows(self.plain, (sequence, state, weight, None), (1, 0, None, 0), (-2, 0, None))


@pytest.fixture
def recurrence():
    return Recurrence()


def arguments():
    return tensor(GROUPS, STEPS, ROWS, WIDTH), tensor(ROWS, WIDTH), tensor(WIDTH, WIDTH)


def loss_of(function):
    def loss(sequences, state, weight):
        return sum(each.square().sum() for each in vmap(function, (0, None, None))(sequences, state, weight))

    return loss


def test_outside_vmap_the_function_is_called_as_it_is(recurrence):
    sequences, state, weight = arguments()
    assert_close(recurrence.joined(sequences[0], state, weight), recurrence.plain(sequences[0], state, weight))


@pytest.mark.parametrize("group_axis", [0, 1, 3])
def test_groups_share_one_call_in_which_a_constant_state_is_expanded(recurrence, group_axis):
    sequences, state, weight = arguments()
    found = vmap(recurrence.joined, (group_axis, None, None))(sequences.movedim(0, group_axis), state, weight)
    assert recurrence.calls == [((STEPS, GROUPS * ROWS, WIDTH), (GROUPS * ROWS, WIDTH))]
    assert_close(found, vmap(recurrence.plain, (0, None, None))(sequences, state, weight))


def test_nested_maps_are_all_joined():
    x = tensor(2, 3, 4, WIDTH)
    centred = vmap(vmap(lambda rows: on_all_rows(lambda every: every - every.mean(0), [rows], [0], 0)))(x)
    assert_close(centred, x - x.mean((0, 1, 2)))


def test_each_group_keeps_a_weight_that_is_mapped(recurrence):
    sequences, state, _ = arguments()
    given = (sequences, state, tensor(GROUPS, WIDTH, WIDTH))
    assert_close(vmap(recurrence.joined, (0, None, 0))(*given), vmap(recurrence.plain, (0, None, 0))(*given))


def test_autograd_reaches_rows_states_and_weights(recurrence):
    leaves = [each.requires_grad_() for each in arguments()]
    found = torch.autograd.grad(loss_of(recurrence.joined)(*leaves), leaves)
    assert_close(found, torch.autograd.grad(loss_of(recurrence.plain)(*leaves), leaves))


def test_functional_gradients_trace_to_plain_operators(recurrence):
    traced = make_fx(grad(loss_of(recurrence.joined), (0, 1, 2)), tracing_mode="fake")(*arguments())
    assert_close(traced(*arguments()), grad(loss_of(recurrence.plain), (0, 1, 2))(*arguments()))


def test_kernel_without_a_batching_rule_runs_and_trains():
    lstm, x = torch.nn.LSTM(WIDTH, 2), tensor(GROUPS, STEPS, 1, WIDTH)
    found = vmap(lambda sequence: on_all_rows(lambda every: lstm(every)[0], [sequence], [1], 1))(x)
    expected = torch.stack([lstm(sequence)[0] for sequence in x])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sum(), lstm.weight_hh_l0) for each in (found, expected)))
