"""PyTorch's collectives in terms of Weftlink's. Each function checks its tensors, and plans its part of a call.

Which collective is used never depends on what only one rank knows, such as where its tensors lie.
"""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor
from torch.distributed import ReduceOp

from .._buffers import NOTHING, Span, are_apart
from ._call import Call
from ._tensors import check_alike, checked, span


def _check_list(call: Call, name: str, tensors: Sequence[Tensor], other: Tensor) -> None:
    if len(tensors) != call.size:
        raise ValueError(f"{name}'s list has {len(tensors)} tensors, but the group has {call.size} ranks")
    check_alike(name, [other, *tensors])
    if any(tensor.device != tensors[0].device for tensor in tensors):
        raise ValueError(f"{name}'s list has tensors on several devices")
    if tensors[call.rank].numel() != other.numel():
        raise ValueError(
            f"{name}'s list has a tensor of shape {tuple(tensors[call.rank].shape)} for this rank, whose own has "
            f"shape {tuple(other.shape)}"
        )


def _check_whole(call: Call, name: str, whole: Tensor, block: Tensor) -> None:
    check_alike(name, [whole, block])
    if whole.numel() != call.size * block.numel():
        raise ValueError(
            f"{name} has a tensor of shape {tuple(block.shape)} for each of {call.size} ranks, so the whole needs "
            f"{call.size * block.numel()} elements, but has shape {tuple(whole.shape)}"
        )


def all_reduce(call: Call, tensor: Tensor, op: ReduceOp) -> None:
    [operand], how = call.operands([tensor], op)
    call.between("allreduce", operand, _result_of(call, tensor, operand), how)


def reduce(call: Call, tensor: Tensor, op: ReduceOp, root: int) -> None:
    [operand], how = call.operands([tensor], op)
    call.between("reduce", operand, _result_of(call, tensor, operand) if call.rank == root else None, how, root)


def _result_of(call: Call, tensor: Tensor, operand: Tensor) -> Tensor:
    """A reduction is in place, also where its operand is a copy."""
    tensor = checked(tensor)
    return operand if operand.data_ptr() == tensor.data_ptr() else call.copy_later(tensor, operand)


def broadcast(call: Call, tensor: Tensor, root: int) -> None:
    call.between("broadcast", None, call.read(tensor) if call.rank == root else call.write(tensor), root=root)


def all_gather_single(call: Call, output: Tensor, input: Tensor) -> None:
    _check_whole(call, "all_gather", output, input)
    call.between("allgather", call.read(input), call.write(output))


def gather_single(call: Call, output: Tensor, input: Tensor, root: int) -> None:
    if call.rank == root:
        _check_whole(call, "gather", output, input)
    call.between("gather", call.read(input), call.write(output) if call.rank == root else None, root=root)


def reduce_scatter_single(call: Call, output: Tensor, input: Tensor, op: ReduceOp) -> None:
    _check_whole(call, "reduce_scatter", input, output)
    [operand], how = call.operands([input], op)
    call.between("reduce-scatter", operand, call.write(output, operand.dtype), how)


def _gathered(call: Call, outputs: Sequence[Tensor], input: Tensor) -> tuple[Span, list[Span]]:
    blocks, source = [span(block) for block in call.write_blocks(outputs)], call.read(input)
    if span(source) != blocks[call.rank] and not are_apart([span(source), *blocks]):
        source = call.hold(source.clone())
    return span(source), blocks


def all_gather(call: Call, outputs: Sequence[Tensor], input: Tensor) -> None:
    _check_list(call, "all_gather", outputs, input)
    call.plan("allgather-varying", *_gathered(call, outputs, input))


def gather(call: Call, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    if call.rank == root:
        _check_list(call, "gather", outputs, input)
        call.plan("gather-varying", *_gathered(call, outputs, input), root=root)
    else:
        call.plan("gather-varying", span(call.read(input)), NOTHING, root=root)


def scatter(call: Call, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    target = span(call.write(output))
    if call.rank == root:
        _check_list(call, "scatter", inputs, output)
        call.plan("scatter-varying", call.read_blocks([call.read(it) for it in inputs], [target]), target, root=root)
    else:
        call.plan("scatter-varying", NOTHING, target, root=root)


def reduce_scatter(call: Call, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp) -> None:
    _check_list(call, "reduce_scatter", inputs, output)
    operands, how = call.operands(inputs, op)
    target = span(call.write(output, operands[0].dtype))
    call.plan("reduce-scatter-varying", call.read_blocks(operands, [target]), target, how)


def all_to_all(call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if len(inputs) != call.size:
        raise ValueError(f"all_to_all's list has {len(inputs)} tensors, but the group has {call.size} ranks")
    _check_list(call, "all_to_all", outputs, inputs[call.rank])
    _check_list(call, "all_to_all", inputs, outputs[call.rank])
    targets = [span(block) for block in call.write_blocks(outputs)]
    call.plan("alltoall-varying", call.read_blocks([call.read(it) for it in inputs], targets), targets)


def all_to_all_single(
    call: Call, output: Tensor, input: Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
) -> None:
    check_alike("all_to_all_single", [output, input])
    source, target = call.read(input), call.write(output)
    if not are_apart([span(source), span(target)]):
        source = call.hold(source.clone())
    sources, targets = _split(call, "input", source, input_splits), _split(call, "output", target, output_splits)
    if (sent := sources[call.rank][1]) != (received := targets[call.rank][1]):
        raise ValueError(
            f"all_to_all_single sends this rank {sent // input.itemsize} of its own elements, but its output has "
            f"room for {received // input.itemsize}"
        )
    call.plan("alltoall-varying", sources, targets)


def _split(call: Call, name: str, tensor: Tensor, splits: Sequence[int]) -> list[Span]:
    rows = tensor.shape[0] if tensor.dim() else 1
    if len(splits) == 0:
        if rows % call.size:
            raise ValueError(f"all_to_all_single's {name} has {rows} rows, which {call.size} ranks cannot share")
        splits = [rows // call.size] * call.size
    splits = [int(split) for split in splits]
    if len(splits) != call.size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"all_to_all_single's {name} split sizes are {splits}, but must be {call.size} counts that add up to "
            f"its {rows} rows"
        )
    lengths = [split * (tensor.nbytes // max(rows, 1)) for split in splits]
    return list(zip(accumulate(lengths, initial=tensor.data_ptr()), lengths, strict=False))
