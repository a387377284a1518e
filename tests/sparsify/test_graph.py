"""The graph's index follows its edits, and its searches have no limit on depth."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_ext._core.graph import upstream
from jaxopt_ext._core.graph_builder import insert_before, to_graph
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.row_op import is_uniform
from jaxopt_ext._sparsify.passes.value_numbers import ValueNumbers

DEEP = 1200  # More than Python's limit on recursion.


def graph_of(fn, *args):
    return to_graph(jax.make_jaxpr(fn)(*args))


def names(nodes):
    return [node.name for node in nodes]


def negated_often(x):
    for _ in range(DEEP):
        x = lax.neg(x)
    return x


def test_a_loop_that_only_hands_a_variable_on_has_a_use_but_is_no_user():
    graph = graph_of(lambda x: lax.scan(lambda c, _: (c * x, None), 1.0, length=2)[0], 2.0)
    (x,) = graph.inputs
    assert names(use.node for use in graph.uses(x)) == ["scan", "mul"]
    assert names(graph.users(x)) == ["mul"]
    assert graph.only_user(x) is None


def test_a_result_has_no_only_user():
    graph = graph_of(lambda x: (y := lax.sin(x), lax.cos(y)), 2.0)
    assert graph.only_user(graph.inputs[0]).name == "sin"
    assert graph.only_user(graph.outputs[0]) is None


def test_an_edit_moves_up_what_it_needs_and_renews_the_index():
    graph = graph_of(lambda x: (lax.sin(x), lax.exp(lax.cos(x))), 2.0)
    late = graph.outputs[1]
    assert graph.users(late) == []
    insert_before(graph, graph.nodes[0], lax.neg, late)
    assert names(graph.nodes) == ["cos", "exp", "neg", "sin"]
    assert names(graph.users(late)) == ["neg"]


def test_a_postponed_node_takes_its_dependents_along():
    graph = graph_of(lambda x: (lax.exp(lax.cos(x)), lax.sin(x)), 2.0)
    cos, _, sin = graph.nodes
    graph.postpone([cos])
    assert names(graph.nodes) == ["sin", "cos", "exp"]
    assert graph.comes_before(sin, cos)


def test_facts_are_found_through_any_number_of_operations():
    def program(x):
        return negated_often(jnp.zeros(3)), negated_often(x), negated_often(x), -negated_often(x)

    zeros, first, second, other = graph_of(program, jnp.ones(3)).outputs
    assert len(upstream([first])) == DEEP
    assert ranges.is_zero(zeros) and ranges.bounds(first) is None
    assert is_uniform(zeros, [0]) and not is_uniform(first, [0])
    numbers = ValueNumbers()
    assert numbers.of(first) == numbers.of(second) != numbers.of(other)


def test_a_comparison_says_nothing_of_the_elements_at_other_places():
    def program(x):
        return jnp.where(x > 0, lax.rsqrt(x), 0), jnp.where(x > 0, lax.rsqrt(x.T), 0)

    aligned, transposed = graph_of(program, jnp.ones((2, 2))).outputs
    assert ranges.bounds(aligned).is_finite
    assert ranges.bounds(transposed) is None
