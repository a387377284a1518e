"""Evaluates a jaxpr in which some arrays are on the host, through its calls, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph_builder import CALLS
from jaxopt_ext._core.jax_internals import as_remat2, high_level_body, scan_sizes
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.sites import Site
from jaxopt_ext._host.kernels import Caller, HostArray, as_type
from jaxopt_ext._sparsify.offload import operations

Value = Any  # An array, or a `HostArray`.


class Interpreter(Caller):
    def __init__(
        self, token: Array, versions: dict[int, object], is_donated: Sequence[bool], site: Site
    ) -> None:
        super().__init__(token)
        self._versions, self._is_donated, self._site = versions, is_donated, site

    @classmethod
    def of(cls, token: Array, arrays: Sequence[HostArray], donated: Sequence[bool]) -> Interpreter:
        return cls(token, {x.source: x.version for x in arrays}, donated, Site())

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        caller, frozen = self._site, operations.additions_of_zeros(jaxpr)

        def apply(eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
            self._site = caller.of(eqn)
            info = eqn.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with source_info_util.user_context(info.traceback, name_stack=names), eqn.ctx.manager:
                if not any(map(_is_on_host, operands)):
                    return jaxprs.bind(eqn.primitive, operands, eqn.params)
                table = next(filter(_is_on_host, operands))
                if any(x in frozen and x.aval.shape == table.shape for x in eqn.outvars):  # type: ignore[attr-defined]
                    return [table]
                return self._apply(as_remat2(eqn), operands)

        results = jaxprs.evaluate(jaxpr, inputs, apply)
        self._site = caller
        return results

    def expand(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        """Evaluates a function that is written for arrays on a device."""
        leaves = jax.tree.leaves(arguments)
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*jax.tree.map(as_type, arguments))
        results = self.run(jaxprs.without_dead_code(jaxpr), leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def current(self, array: HostArray) -> HostArray:
        """Returns `array`, unless it has been overwritten."""
        if array.version is not self._versions[array.source]:
            raise self.refusal(array, "uses its old value after it has been changed in place")
        return array

    def written(self, array: HostArray) -> HostArray:
        """Records that `array` is overwritten, and returns its new value."""
        self.current(array)
        if not self._is_donated[array.source]:
            cure = "Pass the parameters and the optimizer's state in donate_argnums of jx.jit."
            raise self.refusal(array, "changes it, but it is not donated", cure)
        self._versions[array.source] = version = object()
        return replace(array, version=version)

    def check_result(self, result: HostArray, given: HostArray) -> None:
        if self.current(result).shape != given.shape:
            raise self.refusal(given, "returns it in another shape")
        if result is not given and not self._is_donated[given.source]:
            cure = "Donate it. To keep its values, use np.asarray or jx.save."
            raise self.refusal(given, "returns a copy of it", cure)

    def refusal(self, array: HostArray, fault: str, cure: str = "") -> ValueError:
        eqn = self._site.eqn
        subject = f"{operations.title(eqn)} at {self._site.line}" if eqn else "the function"
        return ValueError(
            f"A table or slot of shape {list(array.shape)} is on the host, and {subject} {fault}. "
            + (cure or "Only look it up, write to its rows, and step on it with a jx optimizer.")
        )

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if operation := operations.find(eqn):
            arrays = [x if _is_on_host(x) else jnp.asarray(x) for x in operands]
            results = operation(self, eqn, arrays)
        elif name in CALLS:
            self._site = self._site.calling(jaxprs.opened(params[CALLS[name]]))
            results = self.run(params[CALLS[name]], operands)
        elif body := high_level_body(params, [x.aval for x in eqn.invars]):
            results = self.run(body, operands)
        else:
            handler = {"cond": self._cond, "while": self._while, "scan": self._scan}.get(name)
            results = handler(params, operands) if handler else None
        if results is None:
            table = next(filter(_is_on_host, operands))
            raise self.refusal(table, "needs all of it on the device")
        return results

    def _nested(self, token: Array) -> Interpreter:
        return Interpreter(token, dict(self._versions), self._is_donated, self._site)

    def _cond(self, params: dict[str, Any], operands: list[Value]) -> list[Value] | None:
        index, *given = operands
        ends: list[tuple[Interpreter, list[Value]]] = []

        def branch(jaxpr: AnyJaxpr) -> Callable[[Array], Any]:
            def run(token: Array) -> tuple[Array, list[Array | None]]:
                inner = self._nested(token)
                results = inner.run(jaxpr, given)
                ends.append((inner, results))
                self._check_same_places(ends[0][1], results)
                return inner.token, _on_device(results)

            return run

        self.token, results = lax.switch(index, list(map(branch, params["branches"])), self.token)
        return self._after(ends, results)

    def _while(self, params: dict[str, Any], operands: list[Value]) -> list[Value]:
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        loop = _Loop(self, operands[split:end], operands[end:])

        def goes_on(state: tuple[Array, list[Array | None]]) -> Array:
            inner, token = self._nested(state[0]), state[0]
            (answer,) = inner.run(params["cond_jaxpr"], [*operands[:split], *loop.carry(state[1])])
            if inner.token is not token:  # A test cannot pass its token on.
                raise self.refusal(next(filter(_is_on_host, operands)), "reads it in its test")
            return answer

        def advance(state: tuple[Array, list[Array | None]]) -> Any:
            return loop.run(params["body_jaxpr"], state, [])[0]

        self.token, last = lax.while_loop(goes_on, advance, loop.first())
        return self._after(loop.ends, last)

    def _scan(self, params: dict[str, Any], operands: list[Value]) -> list[Value] | None:
        num_consts, num_carry = scan_sizes(params)
        end = num_consts + num_carry
        if any(map(_is_on_host, operands[end:])):
            return None
        loop = _Loop(self, operands[:num_consts], operands[num_consts:end])
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (self.token, last), stacks = lax.scan(
            lambda state, xs: loop.run(params["jaxpr"], state, xs),
            loop.first(),
            operands[end:],
            **options,
        )
        return [*self._after(loop.ends, last), *stacks]

    def _check_same_places(self, expected: Sequence[Value], found: Sequence[Value]) -> None:
        for x, y in zip(expected, found, strict=True):
            if getattr(x, "source", None) != getattr(y, "source", None):
                raise self.refusal(x if _is_on_host(x) else y, "exchanges it for another array")

    def _after(
        self, ends: Sequence[tuple[Interpreter, list[Value]]], on_device: Sequence[Array | None]
    ) -> list[Value]:
        """Returns the results of a branch or a loop, given how each of its bodies has ended."""
        before = dict(self._versions)
        for inner, results in ends:
            for array in filter(_is_on_host, results):
                inner.current(array)
            self._versions |= {
                i: object() for i, x in inner._versions.items() if x is not before[i]
            }
        return [
            replace(x, version=self._versions[x.source]) if _is_on_host(x) else own
            for x, own in zip(ends[0][1], on_device, strict=True)
        ]


class _Loop:
    """Carries the token and the arrays on the device. Those on the host stay where they are."""

    def __init__(self, outer: Interpreter, consts: list[Value], start: list[Value]) -> None:
        self._outer, self._consts, self._start = outer, consts, start
        self.ends: list[tuple[Interpreter, list[Value]]] = []

    def first(self) -> tuple[Array, list[Array | None]]:
        return self._outer.token, _on_device(self._start)

    def carry(self, on_device: list[Array | None]) -> list[Value]:
        return [x if _is_on_host(x) else own for x, own in zip(self._start, on_device, strict=True)]

    def run(self, body: AnyJaxpr, state: tuple[Array, Any], slices: list[Array]) -> Any:
        inner, count = self._outer._nested(state[0]), len(self._start)
        results = inner.run(body, [*self._consts, *self.carry(state[1]), *slices])
        carry, stacked = results[:count], results[count:]
        inner._check_same_places([*self._start, *_on_device(stacked)], results)
        for array in filter(_is_on_host, self._consts):  # The next iteration uses it again.
            inner.current(array)
        self.ends.append((inner, carry))
        return (inner.token, _on_device(carry)), stacked


def _is_on_host(x: object) -> bool:
    return isinstance(x, HostArray)


def _on_device(values: Sequence[Value]) -> list[Array | None]:
    return [None if _is_on_host(x) else x for x in values]
