"""Checking tensors, and finding their bytes."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._buffers import Span, check_shape, shared_bytes


def zeros(shape: int | Iterable[int], dtype: torch.dtype | None = None) -> Tensor:
    """A tensor that the ranks of this host can map, so that a large message from it is copied once."""
    shape, dtype = check_shape(shape), dtype or torch.get_default_dtype()
    if 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(shared_bytes(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory is its values, in order."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def plain_span(tensor: Tensor) -> Span | None:
    """The bytes of an ordinary dense tensor on the CPU, found in as few steps as can be."""
    if (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_nested or tensor.is_quantized)
        and (length := tensor.nbytes) + tensor.storage_offset() * tensor.itemsize <= tensor.untyped_storage().nbytes()
    ):
        return tensor.data_ptr(), length
    return None


def checked(tensor: Tensor) -> Tensor:
    """An alias that keeps its memory, whatever the program then does to the tensor itself."""
    if plain_span(tensor) is not None:
        return tensor.detach()
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a tensor is needed, and not {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if not hasattr(tensor, "trigger_wait"):
            raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps")
        tensor = tensor.trigger_wait()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("only all_reduce takes a sparse tensor, in COO, and no call takes a nested or quantised one")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"a tensor is on {tensor.device}, but must be on the CPU or a CUDA device")
    # FSDP frees a storage under its tensors.
    needed = (tensor.storage_offset() + extent(tensor)) * tensor.itemsize
    if tensor.numel() and needed > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's storage has been freed or shrunk")
    return tensor.detach()


def extent(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum(int((length - 1) * stride) for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.resolve_conj().resolve_neg().contiguous()


def check_alike(call: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{call}'s tensors must have one type, but have {tensors[0].dtype} and {tensor.dtype}")


def wait_for_kernels(tensors: Iterable[Tensor]) -> None:
    """Weftlink copies on streams of its own, so what the current ones have been given must have ended."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
