"""The path of CUDA tensors, on the stand-in runtime, whose memory faults if the CPU touches it.

This PyTorch has no CUDA. So a tensor here is one on the CPU that points at such memory and says that it is on a
GPU, and its stream is a list of copies which happen only when that is waited for.
"""

import ctypes
import os
from unittest import mock

import torch
import torch.distributed as dist
from ranks import Case, values
from torch import Tensor


class OnGpu(Tensor):
    is_cuda, is_cpu = True, False

    def detach(self) -> Tensor:
        return self


class Device(Case):
    def setUp(self) -> None:
        super().setUp()
        self.cuda, context = ctypes.CDLL(os.environ["STAND_IN_CUDA"]), ctypes.c_void_p()
        self.assertEqual(self.cuda.cuInit(0), 0)
        self.assertEqual(self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), 0)
        self.assertEqual(self.cuda.cuCtxSetCurrent(context), 0)
        self.queued: list[tuple[Tensor, Tensor]] = []
        patch = mock.patch("torch.cuda.current_stream", return_value=mock.Mock(synchronize=self.run_kernels))
        patch.start()
        self.addCleanup(patch.stop)

    def copy(self, function: str, target: Tensor, source: Tensor) -> None:
        pointers = (ctypes.c_void_p(it.data_ptr()) for it in (target, source))
        self.assertEqual(getattr(self.cuda, function)(*pointers, ctypes.c_size_t(source.nbytes)), 0)

    def run_kernels(self) -> None:
        while self.queued:
            self.copy("cuMemcpyHtoD_v2", *self.queued.pop())

    def on_gpu(self, content: Tensor) -> Tensor:
        address = ctypes.c_void_p()
        self.assertEqual(self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(content.nbytes)), 0)
        memory = (ctypes.c_ubyte * content.nbytes).from_address(address.value or 0)
        tensor = torch.frombuffer(memory, dtype=content.dtype).view(content.shape).as_subclass(OnGpu)
        self.queued.append((tensor, content))
        return tensor

    def on_host(self, tensor: Tensor) -> Tensor:
        self.copy("cuMemcpyDtoH_v2", host := torch.empty(tensor.shape), tensor)
        return host

    def test_calls_follow_the_stream_and_never_touch_the_memory(self) -> None:
        for length in (3, 100_000):
            everyone = torch.stack([values(rank, [length]) for rank in self.ranks])
            own = everyone[self.rank]
            dist.all_reduce(tensor := self.on_gpu(own))
            self.assert_same(self.on_host(tensor), everyone.sum(0))
            dist.all_gather_into_tensor(whole := self.on_gpu(everyone * 0), self.on_gpu(own), async_op=True).wait()
            self.assert_same(self.on_host(whole), everyone)
            dist.all_to_all_single(whole, self.on_gpu(everyone))
            self.assert_same(self.on_host(whole), own.expand_as(everyone))
            work = dist.isend(self.on_gpu(own), self.next)
            dist.recv(tensor := self.on_gpu(own), self.previous)
            work.wait()
            self.assert_same(self.on_host(tensor), everyone[self.previous])
