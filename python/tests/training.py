"""PyTorch's layers above the group. Each rank also trains the same model alone, on all the data."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import IS_LONG, Case, values
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

STEPS = 4


class Model(nn.Module):
    def __init__(self, is_sparse: bool = False, has_spare: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(50, 10, sparse=is_sparse)
        self.up, self.down = nn.Linear(10, 24), nn.Linear(24, 7)
        self.spare = nn.Linear(3, 3) if has_spare else None

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down(self.up(self.embedding(tokens)).tanh())


def train(model: nn.Module, share: Callable[[Tensor], Tensor]) -> nn.Module:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(STEPS):
        tokens = share(torch.randint(50, [24], generator=torch.Generator(torch.get_default_device()).manual_seed(step)))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens % 7).backward()
        optimiser.step()
    return model


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Training(Case):
    def check(self, model: Model, wrap: Callable[[Model], nn.Module], splits: bool = True, error: float = 1e-6) -> None:
        alone = train(copy.deepcopy(model), lambda tokens: tokens)
        self.assertGreater((alone.up.weight - model.up.weight).abs().max(), 20 * error)
        together = train(wrap(model), lambda tokens: tokens.chunk(self.size)[self.rank] if splits else tokens)
        for got, expected in zip(together.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(got), expected, rtol=0, atol=error)

    def test_ddp(self) -> None:
        for options in ({}, {"bucket_cap_mb": 0.0005}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
            self.check(Model(), partial(DistributedDataParallel, **options))
        self.check(Model(is_sparse=True), DistributedDataParallel)
        self.check(Model(has_spare=True), lambda model: DistributedDataParallel(model, find_unused_parameters=True))

    def test_ddp_with_hooks(self) -> None:
        def with_hook(state: object, hook: object) -> Callable[[Model], nn.Module]:
            def wrap(model: Model) -> nn.Module:
                wrapped = DistributedDataParallel(model, bucket_cap_mb=0.0005)
                wrapped.register_comm_hook(state, hook)
                return wrapped

            return wrap

        self.check(Model(), with_hook(None, default_hooks.allreduce_hook))
        self.check(Model(), with_hook(None, default_hooks.fp16_compress_hook), error=1e-4)
        # At full rank it loses nothing. Each bucket starts two more collectives from its callbacks.
        state = powerSGD_hook.PowerSGDState(None, 10, start_powerSGD_iter=2, min_compression_rate=0)
        self.check(Model(), with_hook(state, powerSGD_hook.powerSGD_hook), error=1e-4)

    def test_ddp_with_uneven_inputs(self) -> None:
        model = DistributedDataParallel(Model())
        with model.join():
            for _ in range(self.rank + 1):
                model(torch.tensor([self.rank])).sum().backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
        dist.broadcast(first := model.module.up.weight.detach().clone(), 0)
        self.assert_same(model.module.up.weight, first)

    def test_fsdp2(self) -> None:
        def shard(model: Model) -> nn.Module:
            fully_shard(model.up, mesh=mesh)
            return fully_shard(model, mesh=mesh)

        mesh = init_device_mesh(torch.get_default_device().type, (self.size,))
        self.check(Model(), shard)
        if self.size % 2 == 0:
            mesh = init_device_mesh(
                torch.get_default_device().type, (self.size // 2, 2), mesh_dim_names=("replicate", "shard")
            )
            self.check(Model(), shard)

    def test_tensor_parallelism(self) -> None:
        mesh, plan = (
            init_device_mesh(torch.get_default_device().type, (self.size,)),
            {"up": ColwiseParallel(), "down": RowwiseParallel()},
        )
        self.check(Model(), lambda model: parallelize_module(model, mesh, plan), splits=False)

    def test_dtensor(self) -> None:
        mesh, tensor = init_device_mesh(torch.get_default_device().type, (self.size,)), values(0, [7, 5])
        for source in (Shard(0), Shard(1), Replicate()):
            for target in (Shard(0), Shard(1), Replicate()):
                moved = distribute_tensor(tensor, mesh, [source]).redistribute(placements=[target])
                self.assert_same(moved.full_tensor(), tensor)
            moved = DTensor.from_local(tensor, mesh, [Partial()]).redistribute(placements=[source])
            self.assert_same(moved.full_tensor(), tensor * self.size)
        self.assertRaisesRegex(TypeError, "DTensor", dist.all_reduce, moved)

    def test_functional_collectives(self) -> None:
        from torch.distributed import _functional_collectives as functional

        def twice(tensor: Tensor) -> Tensor:
            exchanged = functional.all_to_all_single(tensor, None, None, dist.group.WORLD)
            return functional.all_reduce(exchanged + 1, "sum", dist.group.WORLD)

        for function in [twice, *([torch.compile(twice, backend="aot_eager", fullgraph=True)] if IS_LONG else [])]:
            dist.all_reduce(result := function(torch.full([self.size], self.rank + 0.0)))
            self.assert_same(result + 0, (torch.arange(self.size) + 1.0) * self.size**2)

    def test_checkpoints_are_loaded_in_another_layout(self) -> None:
        mesh, tensor = init_device_mesh(torch.get_default_device().type, (self.size,)), values(0, [7, 5])
        with tempfile.TemporaryDirectory() as own:
            dist.broadcast_object_list(folders := [own])
            state = {"tensor": distribute_tensor(tensor, mesh, [Shard(0)])}
            checkpoint.save(state, checkpoint_id=f"{folders[0]}/now")
            checkpoint.async_save(state, checkpoint_id=f"{folders[0]}/later").result()
            for name in ("now", "later"):
                loaded = {"tensor": distribute_tensor(tensor * 0, mesh, [Shard(1)])}
                checkpoint.load(loaded, checkpoint_id=f"{folders[0]}/{name}")
                self.assert_same(loaded["tensor"].full_tensor(), tensor)

    def test_loaders_fork_during_a_call(self) -> None:
        data = range(6 * self.size)
        loader = DataLoader(data, 3, sampler=DistributedSampler(data), num_workers=2, multiprocessing_context="fork")
        for _ in range(2):
            work = dist.all_reduce(large := torch.ones(1 << 20), async_op=True)
            dist.all_reduce(total := sum(batch.sum() for batch in loader))
            work.wait()
            self.assertEqual((total.item(), large.min().item()), (sum(data), self.size))
