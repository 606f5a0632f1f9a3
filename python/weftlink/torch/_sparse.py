"""The allreduce of a sparse tensor: every rank gets every other's entries, and adds them in the ranks' order."""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._buffers import PRIVATE_TAGS
from .._errors import Mismatch
from ._call import Call
from ._tensors import span, wait_for_kernels

# The first round gathers the number of entries and what the tensor is, as text of this length.
NOTICE_BYTES = 256


def all_reduce(call: Call, tensor: Tensor, op: ReduceOp) -> None:
    if op.op.name not in ("SUM", "AVG"):
        raise ValueError(f"a sparse all_reduce takes SUM or AVG, and not {op.op.name}")
    if op.op.name == "AVG" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"a sparse all_reduce cannot average {tensor.dtype}")
    own = tensor.detach().coalesce()
    indices, values = call.read(own.indices()), call.read(own.values())
    what = f"sparse all_reduce ({op.op.name}) of {own.dtype} {tuple(own.shape)}, sparse in {own.sparse_dim()}"
    text = f"{len(values)} {what}".encode()[:NOTICE_BYTES].ljust(NOTICE_BYTES)
    notice = call.hold(torch.frombuffer(bytearray(text), dtype=torch.uint8))
    notices = call.hold(notice.new_empty(call.size, NOTICE_BYTES))
    call.between("allgather", notice, notices)
    # The second round begins at a different time on each rank, so it is messages, and in no order with other calls.
    native, tag = call.group._native, PRIVATE_TAGS + next(call.group._sparse_calls)
    entries: list[tuple[Tensor, Tensor]] = []

    def exchange() -> None:
        told = [bytes(row).decode(errors="replace").strip().partition(" ") for row in notices.tolist()]
        for rank, (count, _, theirs) in enumerate(told):
            if theirs != told[call.rank][2]:
                raise Mismatch(f"the ranks' calls do not agree: this one's is {what}, and rank {rank}'s is {theirs}")
            shapes = (own.sparse_dim(), int(count)), (int(count), *values.shape[1:])
            is_own = rank == call.rank
            entries.append((indices, values) if is_own else (indices.new_empty(shapes[0]), values.new_empty(shapes[1])))
        wait_for_kernels([values])
        for rank in [rank for rank in range(call.size) if rank != call.rank]:
            for incoming, outgoing in zip(entries[rank], (indices, values), strict=True):
                call.requests.append(native.recv(span(call.hold(incoming)), rank, tag, call))
                call.requests.append(native.send(span(outgoing), rank, tag, call))

    def add() -> None:
        all_indices, all_values = zip(*entries, strict=True)
        terms = torch.cat(all_indices, dim=1), torch.cat(all_values)
        total = torch.sparse_coo_tensor(*terms, own.shape, check_invariants=True).coalesce()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total / call.size if op.op.name == "AVG" else total)

    call.must_end_unasked = True
    call.then(exchange)
    call.then(add)
