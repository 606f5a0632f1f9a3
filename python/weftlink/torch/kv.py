"""Transfers of KV-cache pages between processes that share no job, such as prefill and decode workers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .. import _native
from .._exit import close_at_exit
from ._tensors import checked, extent, is_dense, wait_for_kernels

__all__ = ["Agent", "Event", "Peer", "Pool", "Transfer"]


class Agent:
    """One process's end of its transfers. A thread of its own serves the peers, which need the same secret.

    `timeout` bounds a transfer that does not move, in seconds. `settings` overrule the `WEFTLINK_` variables.
    """

    def __init__(
        self,
        *,
        this_host_only: bool = False,
        timeout: float | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._native = _native.Agent({name: str(it) for name, it in (settings or {}).items()}, timeout, this_host_only)
        close_at_exit(self)

    @property
    def ticket(self) -> bytes:
        """What other agents connect with."""
        return self._native.ticket()

    def connect(self, ticket: bytes) -> Peer:
        """Connects to the agent that has this ticket."""
        return Peer(self._native.connect(ticket))

    def register(
        self,
        name: str,
        layers: Tensor | Sequence[Tensor],
        *,
        planes: int = 1,
        planes_apart: bool = False,
        heads: range | None = None,
        model_heads: int | None = None,
        tokens: int | None = None,
        order: Literal["heads_first", "tokens_first"] = "heads_first",
    ) -> Pool:
        """Offers the program's cache to every peer, as a pool of that name, for as long as the result is kept.

        Each layer is a tensor of [page, ...], or of [plane, page, ...] if the planes are apart. The other arguments
        say what is in a page, so that pools can differ in their heads and in their order.
        """
        tensors = [checked(layer) for layer in layers]
        if (heads is None) != (model_heads is None) or (heads is not None and heads.step != 1):
            raise ValueError("give `heads` as a range of consecutive ones, together with `model_heads`")
        shape = {
            **_pages_of(tensors, planes if planes_apart else None),
            "planes": planes,
            "planes_apart": planes_apart,
            "heads": None if heads is None else (heads.start, heads.stop, model_heads),
            "tokens": tokens,
            "order": order,
        }
        wait_for_kernels(tensors)
        spans = [(layer.data_ptr(), extent(layer) * layer.itemsize) for layer in tensors]
        return Pool(self._native.register(name, shape, spans, tensors), tensors)

    def next_event(self, timeout: float) -> Event | None:
        """The oldest unread event, or `None` if there is none within that many seconds."""
        if (event := self._native.next_event(timeout)) is None:
            return None
        kind, peer, notice, error = event
        return Event(kind, Peer(peer), error, *(notice or ()))

    def close(self) -> None:
        """Disconnects every peer."""
        self._native.close()


def _pages_of(layers: Sequence[Tensor], planes_apart: int | None) -> dict[str, int]:
    if len({(layer.shape, layer.stride(), layer.dtype) for layer in layers}) != 1:
        raise ValueError("a pool needs one or more layers, of the same shape, strides and type")
    layer, axis = layers[0], 0 if planes_apart is None else 1
    if layer.dim() <= axis or layer.numel() == 0 or planes_apart not in (None, layer.shape[0]):
        form = "[page, ...]" if planes_apart is None else f"[{planes_apart}, page, ...]"
        raise ValueError(f"a layer has shape {tuple(layer.shape)}, but must be {form}, and not empty")
    piece, pages = layer[(0,) * (axis + 1)], layer.shape[axis]
    stride = layer.stride(axis) if pages > 1 else layer.stride(0) if axis else piece.numel()
    if not is_dense(piece) or (planes_apart not in (None, 1) and layer.stride(0) != pages * stride):
        raise ValueError(
            "a page must be contiguous, and planes evenly spaced; permute the layer to its order in memory"
        )
    return {"pages": pages, "page_bytes": layer.nbytes // pages, "page_stride": stride * layer.itemsize}


class Pool:
    """A cache that peers can push to and pull from."""

    def __init__(self, native: _native.Pool, layers: Sequence[Tensor]) -> None:
        self._native = native
        self._on_devices = list({layer.device: layer for layer in layers}.values())
        close_at_exit(self)

    def revoke(self, tag: int) -> None:
        """Fails the peers' transfers with this `notify` tag, now and later. It returns when none touches the pool."""
        self._native.revoke(tag)

    def close(self) -> None:
        """Fails its transfers, and returns when nothing touches its tensors."""
        self._native.close()
        self._on_devices = []


class Peer:
    """Another agent. Either end can push and pull."""

    def __init__(self, native: _native.Peer) -> None:
        self._native = native

    @property
    def id(self) -> int:
        """A number that no other connection of this agent ever has."""
        return self._native.id

    @property
    def backend(self) -> str:
        """The name of the backend that carries its pages."""
        return self._native.backend

    def push(
        self,
        pool: Pool,
        pages: Sequence[int] | Tensor,
        remote_pool: str,
        remote_pages: Sequence[int] | Tensor,
        *,
        layers: range | None = None,
        first_remote_layer: int | None = None,
        notify: int | None = None,
        layer_by_layer: bool = False,
    ) -> Transfer:
        """Starts to copy each of `pages` to the peer's page that it is paired with, in every layer or in `layers`.

        With a `notify` tag, the peer gets an event at the end. `layer_by_layer` holds layers until they are released.
        """
        wanted = _wanted(pages, remote_pool, remote_pages, layers, first_remote_layer, notify, layer_by_layer)
        return self._start(True, pool, wanted)

    def pull(
        self,
        pool: Pool,
        pages: Sequence[int] | Tensor,
        remote_pool: str,
        remote_pages: Sequence[int] | Tensor,
        *,
        layers: range | None = None,
        first_remote_layer: int | None = None,
        notify: int | None = None,
        layer_by_layer: bool = False,
    ) -> Transfer:
        """The same, from the peer."""
        wanted = _wanted(pages, remote_pool, remote_pages, layers, first_remote_layer, notify, layer_by_layer)
        return self._start(False, pool, wanted)

    def disconnect(self) -> None:
        """Fails the transfers of both ends, and returns when none touches a page here."""
        self._native.disconnect()

    def _start(self, is_push: bool, pool: Pool, wanted: Mapping[str, object]) -> Transfer:
        wait_for_kernels(pool._on_devices)
        return Transfer(self._native.start(is_push, pool._native, wanted), pool)


def _wanted(
    pages: Sequence[int] | Tensor,
    remote_pool: str,
    remote_pages: Sequence[int] | Tensor,
    layers: range | None,
    first_remote: int | None,
    notify: int | None,
    layer_by_layer: bool,
) -> dict[str, object]:
    here, there = (it.tolist() if isinstance(it, Tensor) else list(it) for it in (pages, remote_pages))
    if not all(0 <= page < 1 << 32 for page in [*here, *there]):
        raise ValueError("a page's number is negative, or beyond any pool")
    if layers.step != 1 if layers is not None else first_remote is not None:
        raise ValueError("give `layers` as a range of consecutive ones; `first_remote_layer` needs it")
    if layers is not None and first_remote is None:
        first_remote = layers.start
    return {
        "pages": here,
        "remote_pool": remote_pool,
        "remote_pages": there,
        "layers": None if layers is None else (layers.start, layers.stop, first_remote),
        "notify": notify,
        "layer_by_layer": layer_by_layer,
    }


class Transfer:
    """A push or a pull. Its pages here are safe to reuse once it is done, with any result."""

    def __init__(self, native: _native.Transfer, pool: Pool) -> None:
        self._native, self._pool = native, pool

    def release_layers(self, count: int) -> None:
        """Lets its first `count` layers go, once the kernels on the current stream have ended."""
        wait_for_kernels(self._pool._on_devices)
        self._native.release_layers(count)

    def layers_done(self) -> int:
        """How many of its first layers this end is done with."""
        return self._native.layers_done()

    def wait_for_layers(self, count: int) -> None:
        """Blocks until `layers_done` is at least `count`."""
        self._native.wait(count)

    def is_done(self) -> bool:
        """Whether it has ended, so that `wait` returns at once."""
        return self._native.is_done()

    def wait(self) -> None:
        """Blocks until every page is at its destination. After Ctrl-C the transfer goes on."""
        self._native.wait(None)

    def cancel(self) -> None:
        """Starts to give it up. It is done within about two seconds."""
        self._native.cancel()


@dataclass(frozen=True)
class Event:
    """Something that a peer has done. Only a notification has the last three fields."""

    kind: Literal["connected", "notified", "disconnected"]
    peer: Peer
    error: Exception | None
    """Why its transfer has failed, or its connection has ended."""
    tag: int | None = None
    pool: str | None = None
    direction: str | None = None
    """Whether the peer's transfer was a "push" or a "pull"."""
