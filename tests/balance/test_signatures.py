"""Signatures that repeat one another keep the same arguments and defaults."""

import inspect
import pickle
import typing

import pytest

from jax_impl.balance import Balancer as JaxBalancer
from torch_impl.balance import WEIGHTINGS
from torch_impl.balance import Balancer as TorchBalancer


def arguments(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def test_both_balancers_take_the_same_settings():
    assert arguments(TorchBalancer) == arguments(JaxBalancer)


def test_inspect_takes_the_arguments_of_the_step():
    assert arguments(JaxBalancer.inspect) == arguments(JaxBalancer.grad)
    assert set(arguments(TorchBalancer.inspect)) < set(arguments(TorchBalancer.backward))


def test_the_overloads_of_backward_differ_only_in_last():
    def others(function):
        return [argument for argument in arguments(function) if argument[0] != "last"]

    overloads = typing.get_overloads(TorchBalancer.backward)
    assert list(map(others, overloads)) == 2 * [others(TorchBalancer.backward)]


@pytest.mark.parametrize("kind", WEIGHTINGS.values())
def test_a_weighting_is_found_where_older_pickles_look_for_it(kind):
    assert pickle.loads(f"ctwinspec.balance._settings\n{kind.__name__}\n.".encode()) is kind
