"""Resharding, experts and KV caches. Every rank runs these."""

import itertools

import torch
import torch.distributed as dist
import weftlink
from ranks import Case, values
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from weftlink.torch import Dispatcher, Layout, kv, reshard, start_reshard


class Resharding(Case):
    def test_it_cuts_as_dtensor_does(self) -> None:
        mesh, placements = (
            init_device_mesh(torch.get_default_device().type, (self.size,)),
            [Shard(0), Shard(-1), Replicate()],
        )
        for dtype, source, target in itertools.product([torch.bfloat16, torch.bool], placements, placements):
            tensor = values(0, [5, 7], dtype)
            own, expected = (distribute_tensor(tensor, mesh, [it]).to_local() for it in (source, target))
            self.assert_same(reshard(own, [5, 7], Layout(mesh, [source]), Layout(mesh, [target])), expected)

    def test_between_meshes(self) -> None:
        terms = [values(rank, [6, 5], torch.complex64).T for rank in self.ranks]
        source, target = Layout(self.ranks[1:], [Partial()]), Layout([[1], [0]], [Shard(0), Replicate()], chunked=False)
        [shard] = start_reshard(terms[self.rank], [5, 6], source, target).get_future().wait()
        part = {1: (slice(0, 3), slice(0, 6)), 0: (slice(3, 5), slice(0, 6))}.get(self.rank)
        self.assertEqual(target.shard([5, 6]), part)
        self.assert_same(shard, terms[0].new_empty(0) if part is None else sum(terms[1:], terms[0] * 0)[part])

    def test_bad_arguments(self) -> None:
        good, tensor = Layout(self.ranks, [Replicate()]), torch.zeros(2, 3)
        for text, shape, layout in [
            ("this rank's shard", [3, 2], good),
            ("2 dimensions", [2, 3], Layout(self.ranks, [Shard(2)])),
            ("avg", [2, 3], Layout(self.ranks, [Partial("avg")])),
            ("twice", [2, 3], Layout([0, 0], [Replicate()])),
        ]:
            self.assertRaisesRegex(ValueError, text, reshard, tensor, shape, good, layout)


class Experts(Case):
    def batch(self, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        choices = torch.randint(
            -1, 7, [5 * rank, 3], generator=torch.Generator(torch.get_default_device()).manual_seed(rank)
        )
        return values(rank, [16, 5 * rank]).T, choices, values(rank, [5 * rank, 3])

    def test_a_layer_matches_one_process(self) -> None:
        tokens, choices, weights = self.batch(self.rank)
        expected = tokens * (weights * (choices + 1)).sum(1, keepdim=True)
        for mode, is_split in itertools.product(["throughput", " Low-Latency"], [False, True]):
            dispatcher = Dispatcher(7, 16, 3, torch.float32, mode=mode, max_tokens=20)
            rows, route = dispatcher.dispatch(tokens, choices, weights)
            self.assert_same(list(rows), [self.batch(rank)[0][token] for rank, token, _ in route.origins()])
            self.assertEqual([expert for expert, _ in route.groups()], list(dispatcher.local_experts))
            for expert, group in route.groups():
                rows[group] *= expert + 1
            if is_split:
                dispatcher.combine_send(route, rows)
            self.assert_same(dispatcher.combine_receive() if is_split else dispatcher.combine(route, rows), expected)
            dist.barrier()
            dispatcher.close()

    def test_quantised_rows(self) -> None:
        for name, dtype in [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)]:
            dispatcher = Dispatcher(7, 16, 3, torch.float32, quantisation=name, scale_group=8)
            dispatcher.dispatch_send(*self.batch(self.rank))
            rows, scales, route = dispatcher.dispatch_receive_quantised()
            self.assertEqual(rows.dtype, dtype)
            expected = torch.stack([self.batch(rank)[0][token] for rank, token, _ in route.origins()])
            torch.testing.assert_close(rows.float() * scales.repeat_interleave(8, 1), expected, rtol=0, atol=0.01)
            dist.barrier()

    def test_one_rank_s_mistake_fails_the_others(self) -> None:
        dispatcher, (tokens, choices, weights) = Dispatcher(7, 16, 3, torch.float32), self.batch(1)
        with self.assertRaisesRegex(TypeError if self.rank == 0 else weftlink.Abandoned, "torch.float64"):
            dispatcher.dispatch(tokens.double() if self.rank == 0 else tokens, choices, weights)


class Caches(Case):
    def test_pages_move_between_layouts(self) -> None:
        def cache(rank: int) -> Tensor:
            """[layer, plane, page, head, token, element]"""
            return values(rank, [3, 2, 8, 4, 5, 6], torch.bfloat16)

        agent, half = kv.Agent(this_host_only=True), torch.zeros(8, 3, 2, 5, 2, 6, dtype=torch.bfloat16)
        source = agent.register(
            "all", cache(self.rank), planes=2, planes_apart=True, heads=range(4), model_heads=4, tokens=5
        )
        target = agent.register(
            "half", half.unbind(1), planes=2, heads=range(2, 4), model_heads=4, tokens=5, order="tokens_first"
        )
        dist.all_gather_object(tickets := [b""] * self.size, agent.ticket)
        peer = agent.connect(tickets[self.next])
        transfer = peer.push(source, torch.tensor([1, 5]), "half", [7, 0], notify=42, layer_by_layer=True)
        self.assertEqual((transfer.is_done(), transfer.layers_done()), (False, 0))
        transfer.release_layers(3)
        transfer.wait()
        peer.pull(target, [3], "all", [2], layers=range(1, 2), first_remote_layer=0).wait()
        events = [agent.next_event(100) for _ in range(2)]
        told = [event and (event.kind, event.tag, event.pool, event.direction, event.error) for event in events]
        self.assertEqual(told, [("connected", None, None, None, None), ("notified", 42, "half", "push", None)])

        expected = torch.zeros_like(half)
        expected[[7, 0]] = cache(self.previous)[:, :, [1, 5], 2:].permute(2, 0, 1, 4, 3, 5)
        expected[3, 1] = cache(self.next)[0, :, 2, 2:].transpose(1, 2)
        self.assert_same(half, expected)
        self.assertRaisesRegex(ValueError, "out of range", peer.push, source, [8], "half", [0])
        self.assertRaisesRegex(ValueError, "nowhere", peer.push(source, [0], "nowhere", [0]).wait)
        self.assertRaisesRegex(ValueError, "contiguous", agent.register, "bad", half.mT)
        dist.barrier()
        agent.close()
        self.assertRaisesRegex(ValueError, "closed", agent.connect, tickets[0])
