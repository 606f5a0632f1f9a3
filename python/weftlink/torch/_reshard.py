"""Converting a tensor from one layout to another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from .._buffers import NOTHING, check_shape, combination
from ._call import Call
from ._group import ProcessGroup, group_of
from ._tensors import name_of, span
from ._work import Work, wait_for_hook

Described = tuple[list[int], list[int], list[int | str], bool]


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies.

    `mesh` is a `DeviceMesh`, or global ranks in nested lists. `placements` has DTensor's `Shard`, `Replicate` or
    `Partial` for each of its axes. Shards are cut as DTensor cuts them, or if not `chunked`, as evenly as can be.
    """

    mesh: "dist.device_mesh.DeviceMesh | Tensor | Sequence[object]"
    placements: "Sequence[dist.tensor.Placement]"
    chunked: bool = field(default=True, kw_only=True)

    def shard(self, shape: Sequence[int], group: dist.ProcessGroup | None = None) -> tuple[slice, ...] | None:
        """This rank's part of a tensor of that shape, or `None` if it is not in the mesh."""
        group, shape = group_of(group), check_shape(shape)
        parts = group._native.shard(shape, self._describe(group, len(shape)))
        return None if parts is None else tuple(slice(*part) for part in parts)

    def _describe(self, group: ProcessGroup, dimensions: int) -> Described:
        mesh = torch.as_tensor(getattr(self.mesh, "mesh", self.mesh), device="cpu")
        ranks = [dist.get_group_rank(group, rank) for rank in check_shape(mesh.flatten().tolist())]
        return list(mesh.shape), ranks, [_along(it, dimensions) for it in self.placements], self.chunked


def _along(placement: "dist.tensor.Placement", dimensions: int) -> int | str:
    # Their subclasses, such as a strided shard, lie otherwise.
    match type(placement).__name__:
        case "Shard" if -dimensions <= placement.dim < dimensions:
            return int(placement.dim) % dimensions
        case "Replicate":
            return "broadcast"
        case "Partial" if placement.reduce_op in ("sum", "min", "max"):
            return str(placement.reduce_op)
    raise ValueError(
        f"a placement is {placement!r}, but must be Replicate, Partial by sum, min or max, or a Shard of one of "
        f"the tensor's {dimensions} dimensions"
    )


def _element(dtype: torch.dtype, layouts: Sequence[Described]) -> tuple[str, list[int]]:
    """The type that is moved, and a last dimension if an element is several of those."""
    ops = {along for layout in layouts for along in layout[2] if isinstance(along, str)} - {"broadcast"}
    if dtype == torch.bool and ops:
        raise ValueError("a tensor of bools cannot be partial")
    if not ops and (dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize == 1)):
        return "uint8", []
    names = [combination(name_of(dtype), op)[0] for op in ops or ["sum"]]
    return names[0], [2] if dtype.is_complex else []


def start_reshard(
    tensor: Tensor, shape: Sequence[int], source: Layout, destination: Layout, group: dist.ProcessGroup | None = None
) -> dist.Work:
    """A `reshard` that does not block. Its work's `result()` is a list of the new shard."""
    group, shape = group_of(group), check_shape(shape)
    call, layouts = Call(group), (source._describe(group, len(shape)), destination._describe(group, len(shape)))
    own, new = (group._native.shard(shape, layout) for layout in layouts)
    input, (element, last) = call.read(tensor), _element(tensor.dtype, layouts)
    if own is not None and (needed := tuple(end - start for start, end in own)) != tuple(input.shape):
        raise ValueError(f"the tensor has shape {tuple(input.shape)}, but this rank's shard has {needed}")
    output = call.hold(input.new_empty([0] if new is None else [end - start for start, end in new]))
    wait_for_hook()
    call.begin()
    shards = (NOTHING if own is None else span(input)), span(output)
    call.requests.append(group._native.reshard(([*shape, *last], element), layouts, shards, call))
    return Work([output], call)


def reshard(
    tensor: Tensor, shape: Sequence[int], source: Layout, destination: Layout, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Takes this rank's shard of a tensor whose whole has `shape`, and gives its shard in another layout.

    Every rank of the group calls it. One outside the source's mesh gives any tensor of the right type and device,
    and one outside the destination's gets an empty one. Gradients do not flow through it.
    """
    return start_reshard(tensor, shape, source, destination, group).result()[0]
