"""Dispatch of tokens to the ranks of their experts, and the weighted sum of the results."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._exit import close_at_exit
from ._group import group_of
from ._tensors import checked, dense, name_of, span, wait_for_kernels


class Route:
    """How the rows of one dispatch are grouped, and their way back. They are ordered by expert, rank and token."""

    def __init__(self, native: _native.Route, first_expert: int) -> None:
        self._native, self._first_expert = native, first_expert

    @property
    def counts(self) -> list[int]:
        """How many rows each of this rank's experts got."""
        return self._native.counts

    def groups(self) -> Iterator[tuple[int, slice]]:
        """Each of this rank's experts, by its number among all, and its rows."""
        start = 0
        for expert, count in enumerate(self.counts, self._first_expert):
            yield expert, slice(start, start + count)
            start += count

    def origins(self) -> list[tuple[int, int, float]]:
        """For each row: the rank in the group that dispatched it, its token there, and its weight."""
        return self._native.origins()


class Dispatcher:
    """A layer of experts, which every rank of the group makes alike. Any error fails it for good, on every rank.

    `mode` is "throughput" or "low_latency", which needs `max_tokens`. `quantisation` is "int8" or "fp8".
    Gradients do not flow through it.
    """

    def __init__(
        self,
        experts: int,
        hidden: int,
        top_k: int,
        dtype: torch.dtype,
        group: dist.ProcessGroup | None = None,
        *,
        mode: str = "throughput",
        max_tokens: int | None = None,
        quantisation: str | None = None,
        scale_group: int | None = None,
        experts_per_rank: Sequence[int] | None = None,
    ) -> None:
        settings = {
            "experts": experts,
            "hidden": hidden,
            "top_k": top_k,
            "data_type": name_of(dtype),
            "mode": mode,
            "max_tokens": max_tokens,
            "quantisation": quantisation,
            "scale_group": scale_group,
            "experts_per_rank": experts_per_rank,
        }
        self._native = _native.Dispatcher(group_of(group)._native, settings)
        self._hidden, self._top_k, self._dtype = hidden, top_k, dtype
        self._quantised = torch.int8 if (quantisation or "").strip().lower() == "int8" else torch.float8_e4m3fn
        self._device = self._combining_on = torch.device("cpu")
        self._combining = 0
        close_at_exit(self)

    @property
    def local_experts(self) -> range:
        """The experts that this rank has."""
        return range(*self._native.local_experts)

    def dispatch(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> tuple[Tensor, Route]:
        """Gives a row for each choice, by any rank, of one of this rank's experts.

        `tokens` is [n, hidden], and the others are [n, top_k]. A choice of -1 goes nowhere.
        """
        self.dispatch_send(tokens, choices, weights)
        return self.dispatch_receive()

    def dispatch_send(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> None:
        """The first half of `dispatch`. The tensors are free when it returns."""
        with self._telling_the_others():
            tokens = self._rows("tokens", tokens, None)
            for name, tensor in (("choices", choices), ("weights", weights)):
                _check_input(name, tensor, len(tokens), self._top_k)
            if choices.is_floating_point() or choices.is_complex():
                raise TypeError(f"the choices are {choices.dtype}, but must be integers")
            # One that is out of range must stay so.
            choices = checked(choices).long().clamp(-(1 << 31), (1 << 31) - 1).int()
            choices, weights = dense(choices), dense(checked(weights).float())
        wait_for_kernels([tokens, choices, weights])
        self._device = tokens.device
        self._native.dispatch_send(span(tokens), span(choices), span(weights))

    def dispatch_receive(self) -> tuple[Tensor, Route]:
        """The second half of `dispatch`."""
        rows = _empty(self._native.incoming_rows(), self._hidden, self._dtype, self._device)
        return rows, Route(self._native.dispatch_receive(span(rows), None), self.local_experts.start)

    def dispatch_receive_quantised(self) -> tuple[Tensor, Tensor, Route]:
        """The same, for experts that compute in 8 bits: the values, and a scale for each `scale_group` of them."""
        count = self._native.incoming_rows()
        values = _empty(count, self._hidden, self._quantised, self._device)
        scales = _empty(count, self._native.scales_per_row, torch.float32, self._device)
        route = self._native.dispatch_receive(span(values), span(scales))
        return values, scales, Route(route, self.local_experts.start)

    def combine(self, route: Route, results: Tensor) -> Tensor:
        """Takes a result for each row of the route, and gives the weighted sum for each of this rank's tokens."""
        results = self._results(route, results)
        sums = _empty(route._native.tokens, self._hidden, self._dtype, results.device)
        self._native.combine(route._native, span(results), span(sums))
        return sums

    def combine_send(self, route: Route, results: Tensor) -> None:
        """The first half of `combine`. It waits for no other rank."""
        results = self._results(route, results)
        self._native.combine_send(route._native, span(results))
        self._combining, self._combining_on = route._native.tokens, results.device

    def combine_receive(self) -> Tensor:
        """The second half of `combine`."""
        sums = _empty(self._combining, self._hidden, self._dtype, self._combining_on)
        self._native.combine_receive(span(sums))
        return sums

    def is_ready(self) -> bool:
        """Makes progress, and says whether no second half would now have to wait."""
        return self._native.is_ready()

    def close(self) -> None:
        """Frees its memory. It is not a collective."""
        self._native.close()

    def _results(self, route: Route, results: Tensor) -> Tensor:
        with self._telling_the_others():
            results = self._rows("results", results, sum(route.counts))
        wait_for_kernels([results])
        return results

    def _rows(self, name: str, tensor: Tensor, count: int | None) -> Tensor:
        _check_input(name, tensor, count, self._hidden)
        if tensor.dtype != self._dtype:
            raise TypeError(f"the {name} are {tensor.dtype}, but the dispatcher is for {self._dtype}")
        return dense(checked(tensor))

    @contextlib.contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self._native.abort(str(error))
            raise


def _check_input(name: str, tensor: Tensor, rows: int | None, width: int) -> None:
    shape = tuple(checked(tensor).shape)
    if len(shape) != 2 or shape[1] != width or rows not in (None, shape[0]):
        raise ValueError(f"the {name} have shape {shape}, but must have ({'n' if rows is None else rows}, {width})")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"the {name} require a gradient, but none flows through a dispatcher; detach them")


def _empty(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(rows, width, dtype=dtype, device=device)
    # The memory may have been another tensor's, whose kernels are still to run.
    wait_for_kernels([tensor])
    return tensor
