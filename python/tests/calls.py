"""Every call of `torch.distributed`, against what one process computes. Every rank runs these."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
import weftlink.torch
from ranks import Case, values
from torch import Tensor
from torch.distributed import ReduceOp

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]
TYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
OUTSIDE = 7


def ops_of(dtype: torch.dtype) -> list[ReduceOp.RedOpType]:
    if dtype == torch.bool:
        return [op for op in COMBINE if op != ReduceOp.AVG]
    return list(COMBINE)[: 2 if dtype.is_complex else 5 if dtype.is_floating_point else None]


def reduced(terms: Sequence[Tensor], op: ReduceOp.RedOpType = ReduceOp.SUM) -> Tensor:
    dtype = terms[0].dtype
    wide = torch.float64 if dtype.is_floating_point else torch.int64 if dtype in INTEGERS else dtype
    total = functools.reduce(COMBINE[op], [term.to(wide) for term in terms])
    if op == ReduceOp.AVG and dtype.is_complex:
        total = torch.view_as_complex(torch.view_as_real(total) / len(terms))
    elif op == ReduceOp.AVG:
        total = total.div(len(terms), rounding_mode="trunc" if dtype in INTEGERS else None)
    return total.to(dtype)


class Placer:
    """Puts values in views of larger tensors, and can tell whether anything around those has changed."""

    def __init__(self, form: str) -> None:
        self.form = form
        self._made: list[tuple[Tensor, Tensor]] = []

    def __call__(self, content: Tensor) -> Tensor:
        shape = content.shape
        if self.form == "contiguous":
            base = torch.full([content.numel() + 2], OUTSIDE).to(content.dtype)
            view = base[1:-1].view(shape)
        elif self.form == "strided":
            base = torch.full([*shape, 3], OUTSIDE).to(content.dtype)
            view = base[..., 1]
        else:
            base = torch.full([3, *reversed(shape)], OUTSIDE).to(content.dtype)
            view = base[1].permute(tuple(reversed(range(len(shape)))))
        self._made.append((base, view))
        return view.copy_(content)

    def is_intact(self) -> bool:
        for _, view in self._made:
            view.copy_(torch.tensor(OUTSIDE).to(view.dtype))
        return all((base == torch.tensor(OUTSIDE).to(base.dtype)).all() for base, _ in self._made)


class Collectives(Case):
    def forms(self) -> Iterator[tuple[Callable[[int], Tensor], Placer, Callable[..., None]]]:
        """For each type, shape, layout and way to wait: some values by seed, their placer, and the caller."""
        shapes = [(3, 2), (), (0, 2), (1,), (300, 301)]
        layouts = itertools.product([torch.float32], shapes, ["contiguous", "strided", "transposed"])
        types = [(dtype, (3, 2), ["contiguous", "strided"][at % 2]) for at, dtype in enumerate(TYPES)]
        for (dtype, shape, form), is_async in itertools.product([*layouts, *types], [False, True]):

            def call(function: Callable[..., dist.Work], *arguments: object, is_async: bool = is_async) -> None:
                work = function(*arguments, None, is_async)
                self.assertEqual(work is not None, is_async)
                if is_async:
                    work.wait()

            # Ranks need not lay their tensors out alike.
            place = Placer("contiguous" if self.rank == 2 else form)
            with self.subTest(dtype=dtype, shape=shape, form=form, is_async=is_async):
                yield functools.cache(functools.partial(values, shape=shape, dtype=dtype)), place, call
                self.assertTrue(place.is_intact())

    def test_every_reduction_of_every_type(self) -> None:
        for dtype in TYPES:
            for op in ops_of(dtype):
                with self.subTest(dtype=dtype, op=op):
                    terms = [values(rank, (self.size, 37), dtype) for rank in self.ranks]
                    expected, own, block = reduced(terms, op), terms[self.rank], terms[0][0].clone()
                    dist.all_reduce(tensor := own.clone(), op)
                    self.assert_same(tensor, expected)
                    dist.reduce(tensor := own.clone(), 1, op)
                    self.assert_same(tensor, expected if self.rank == 1 else own)
                    dist.reduce_scatter_tensor(block, own, op)
                    self.assert_same(block, expected[self.rank])
                    dist.reduce_scatter(block.zero_(), [row.clone() for row in own], op)
                    self.assert_same(block, expected[self.rank])

    def test_premultiplied_sums(self) -> None:
        for factor in (0.5, torch.tensor([0.5])):
            op, terms = dist._make_nccl_premul_sum(factor), [values(rank, [self.size]) for rank in self.ranks]
            dist.all_reduce(tensor := terms[self.rank].clone(), op)
            self.assert_same(tensor, reduced(terms) / 2)
            dist.reduce_scatter_tensor(block := torch.zeros(()), terms[self.rank], op)
            self.assert_same([block, terms[self.rank]], [tensor[self.rank], values(self.rank, [self.size])])

    def test_an_average_of_halves_does_not_overflow(self) -> None:
        dist.all_reduce(tensor := torch.full([5], 60000, dtype=torch.float16), ReduceOp.AVG)
        self.assert_same(tensor, torch.full([5], 60000, dtype=torch.float16))

    def test_all_reduce_reduce_and_broadcast(self) -> None:
        for of, place, call in self.forms():
            total = reduced([of(rank) for rank in self.ranks])
            call(dist.all_reduce, tensor := place(of(self.rank)), ReduceOp.SUM)
            self.assert_same(tensor, total)
            call(dist.reduce, tensor := place(of(self.rank)), 1, ReduceOp.SUM)
            self.assert_same(tensor, total if self.rank == 1 else of(self.rank))
            call(dist.broadcast, tensor := place(of(self.rank)), 1)
            self.assert_same(tensor, of(1))

    def test_gathers_and_scatters(self) -> None:
        for of, place, call in self.forms():
            everyone = [of(rank) for rank in self.ranks]
            call(dist.all_gather, outputs := [place(of(9)) for _ in self.ranks], place(of(self.rank)))
            self.assert_same(outputs, everyone)
            whole = place(torch.stack([of(9)] * self.size))
            call(dist.all_gather_into_tensor, whole, place(of(self.rank)))
            self.assert_same(list(whole), everyone)
            outputs = [place(of(9)) for _ in self.ranks if self.rank == 1]
            call(dist.gather, place(of(self.rank)), outputs, 1)
            self.assert_same(outputs, everyone if self.rank == 1 else [])
            call(dist.scatter, tensor := place(of(9)), [place(it) for it in everyone if self.rank == 1], 1)
            self.assert_same(tensor, of(self.rank))

    def test_all_to_all_and_reduce_scatter(self) -> None:
        for of, place, call in self.forms():
            sent = [of(10 * self.rank + rank) for rank in self.ranks]
            received = [of(10 * rank + self.rank) for rank in self.ranks]
            outputs, inputs = zip(*[(place(of(99)), place(it)) for it in sent], strict=True)
            call(dist.all_to_all, list(outputs), list(inputs))
            self.assert_same(outputs, received)
            whole = place(torch.stack([of(99)] * self.size))
            call(dist.all_to_all_single, whole, place(torch.stack(sent)), None, None)
            self.assert_same(list(whole), received)
            call(dist.reduce_scatter, tensor := place(of(99)), list(inputs), ReduceOp.SUM)
            self.assert_same(tensor, reduced(received))
            call(dist.reduce_scatter_tensor, tensor := place(of(99)), place(torch.stack(sent)), ReduceOp.SUM)
            self.assert_same([tensor, *inputs], [reduced(received), *sent])

    def test_uneven_blocks(self) -> None:
        def block(source: int, target: int) -> Tensor:
            return values(10 * source + target, [(source + 2 * target) % 4, 3])

        sent, received = [block(self.rank, it) for it in self.ranks], [block(it, self.rank) for it in self.ranks]
        output = torch.full_like(torch.cat(received), OUTSIDE)
        dist.all_to_all_single(output, torch.cat(sent), list(map(len, received)), list(map(len, sent)))
        self.assert_same(output, torch.cat(received))
        dist.all_to_all(outputs := [torch.full_like(it, OUTSIDE) for it in received], sent)
        self.assert_same(outputs, received)
        everyone = [block(rank, 0) for rank in self.ranks]
        dist.all_gather(outputs := [torch.full_like(it, OUTSIDE) for it in everyone], everyone[self.rank])
        self.assert_same(outputs, everyone)
        dist.reduce_scatter(output := torch.full_like(everyone[self.rank], OUTSIDE), everyone)
        self.assert_same(output, everyone[self.rank] * self.size)

    def test_tensors_that_share_memory(self) -> None:
        everyone = torch.stack([values(rank, [self.size, 5]) for rank in self.ranks])
        for at in (self.rank, 0):
            whole = torch.zeros_like(everyone)
            dist.all_gather_into_tensor(whole, whole[at].copy_(everyone[self.rank]))
            self.assert_same(whole, everyone)
            dist.all_gather(list(whole.zero_()), whole[at].copy_(everyone[self.rank]))
            self.assert_same(whole, everyone)
            own = everyone[self.rank].clone()
            dist.reduce_scatter_tensor(own[at], own)
            self.assert_same(own[at], everyone.sum(0)[self.rank])
        dist.all_to_all_single(own := everyone[self.rank].clone(), own)
        self.assert_same(own, everyone[:, self.rank])
        dist.reduce_scatter(own := everyone[self.rank].clone(), [own] * self.size)
        self.assert_same(own, everyone.sum(0))
        dist.all_gather([own] * self.size, everyone[0])
        self.assert_same(own, everyone[0])

    def test_unusual_tensors(self) -> None:
        terms = [values(rank, [2, 3, 4, 5]) for rank in self.ranks]
        for make in (torch.nn.Parameter, lambda it: it.to(memory_format=torch.channels_last).requires_grad_()):
            dist.all_reduce(tensor := make(terms[self.rank].clone()))
            self.assert_same(tensor, reduced(terms))
        with torch.inference_mode():
            tensor = terms[self.rank].clone().mT
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        self.assert_same(tensor, reduced(terms).mT)
        dist.all_gather_into_tensor(whole := torch.zeros(self.size, 4), torch.tensor(self.rank + 0.0).expand(4))
        self.assert_same(whole, torch.arange(self.size + 0.0)[:, None].expand(-1, 4))
        dist.reduce(conjugate := torch.tensor([1 + 1j]).conj(), 0)
        self.assert_same(conjugate, torch.tensor([1 - 1j]) * (self.size if self.rank == 0 else 1))
        dist.all_reduce(shared := weftlink.torch.zeros([700, 300]).add_(self.rank))
        self.assert_same(shared, torch.full([700, 300], sum(self.ranks) + 0.0))

    def test_contiguous_tensors_are_not_copied(self) -> None:
        tensor, whole = torch.ones(1000), torch.ones(self.size, 1000)
        other, (outputs, inputs) = whole.clone(), zip(*[(tensor + 0, tensor + 0) for _ in self.ranks], strict=True)
        strided = whole[:, 0]
        with torch.profiler.profile(profile_memory=True) as contiguous:
            for is_async in (False, True):
                for function, arguments in [
                    (dist.all_reduce, (tensor,)),
                    (dist.broadcast, (tensor, 0)),
                    (dist.all_gather, (list(outputs), tensor)),
                    (dist.all_gather_into_tensor, (whole, tensor)),
                    (dist.reduce_scatter, (tensor, list(inputs))),
                    (dist.reduce_scatter_tensor, (tensor, whole)),
                    (dist.all_to_all, (list(outputs), list(inputs))),
                    (dist.all_to_all_single, (other, whole)),
                ]:
                    if work := function(*arguments, async_op=is_async):
                        work.wait()
        with torch.profiler.profile(record_shapes=True) as copying:
            dist.all_reduce(strided)
        names = {event.name for event in contiguous.events()}
        self.assertFalse(names & {"aten::copy_", "aten::cat", "aten::empty"})
        self.assertLessEqual({"weftlink:all_reduce", "weftlink:all_to_all", "weftlink:wait"}, names)
        shapes = {event.name: event.input_shapes for event in copying.events()}
        self.assertEqual(shapes["weftlink:all_reduce"], [[self.size]])
        self.assertIn("aten::copy_", shapes)

    def test_coalesced_forms(self) -> None:
        def some(rank: int) -> list[Tensor]:
            return [values(rank + 10 * length, [self.size, length]) for length in (3, 0, 5)]

        by_tensor = list(zip(*map(some, self.ranks), strict=True))
        sums, stacks = [reduced(terms) for terms in by_tensor], [torch.stack(terms) for terms in by_tensor]
        self.assert_same(dist.all_reduce_coalesced(some(self.rank), async_op=True).wait(), sums)
        dist.all_gather_coalesced(lists := [some(99) for _ in self.ranks], some(self.rank))
        self.assert_same(lists, [some(rank) for rank in self.ranks])
        for is_async, device in itertools.product([False, True], [None, torch.device("cpu")]):
            tensors, wholes, blocks = some(self.rank), [it * 0 for it in stacks], [it[0] * 0 for it in sums]
            for function, arguments in [
                (dist.all_reduce, [tensors]),
                (dist.all_gather_into_tensor, [wholes, some(self.rank)]),
                (dist.reduce_scatter_tensor, [blocks, some(self.rank)]),
            ]:
                with dist._coalescing_manager(device=device, async_ops=is_async) as manager:
                    for one in zip(*arguments, strict=True):
                        function(*one)
                manager.wait()
            self.assert_same([*tensors, *wholes, *blocks], [*sums, *stacks, *(it[self.rank] for it in sums)])

    def test_sparse_all_reduce(self) -> None:
        def sparse(rank: int, dimensions: int) -> Tensor:
            indices = values(rank, [dimensions, 4 * rank], torch.uint8).long()
            return torch.sparse_coo_tensor(indices, values(rank, [4 * rank, 5, 5][: 4 - dimensions]), [9, 5, 5])

        for dimensions in (1, 2, 3):
            expected = reduced([sparse(rank, dimensions).to_dense() for rank in self.ranks])
            dist.all_reduce(tensor := sparse(self.rank, dimensions))
            self.assert_same(tensor.to_dense(), expected)
            works = [dist.all_reduce(sparse(self.rank, dimensions) * it, async_op=True) for it in (1, 2)]
            self.assert_same([work.get_future().wait()[0].to_dense() for work in works], [expected, 2 * expected])

    def test_objects(self) -> None:
        everyone = [{"rank": rank, "text": "x" * 1000 * rank} for rank in self.ranks]
        own, is_root = everyone[self.rank], self.rank == 1
        dist.all_gather_object(gathered := [None] * self.size, own)
        self.assertEqual(gathered, everyone)
        dist.gather_object(own, at_root := [None] * self.size if is_root else None, 1)
        self.assertEqual(at_root, everyone if is_root else None)
        dist.broadcast_object_list(objects := [own], 1)
        self.assertEqual(objects, [everyone[1]])
        dist.scatter_object_list(objects, everyone if is_root else None, 1)
        self.assertEqual(objects, [own])
        if self.rank == 0:
            dist.send_object_list([own], 1)
        elif is_root:
            self.assertEqual((dist.recv_object_list(objects, 0), objects), (0, [everyone[0]]))

    def test_calls_on_the_group_itself(self) -> None:
        group, tensor = dist.group.WORLD, torch.tensor([self.rank + 1.0])
        group.allgather(outputs := [torch.zeros(1) for _ in self.ranks], tensor).wait()
        self.assertEqual([it.item() for it in outputs], [rank + 1 for rank in self.ranks])
        group.broadcast(copy := tensor.clone(), 1).wait()
        self.assertEqual(copy.item(), 2)
        self.assertEqual(group.allreduce(tensor, op=ReduceOp.MAX).result()[0].item(), self.size)
        self.assertEqual(group.allreduce([tensor]).result()[0].item(), self.size**2)
        self.assertEqual((group.name(), dist.get_backend(), group.group_name), ("weftlink", "weftlink", "0"))
        group.monitored_barrier(timedelta(seconds=100))
        if hasattr(dist, "gather_single"):
            dist.monitored_barrier()
            dist.gather_single(tensor + self.rank, whole := torch.zeros(self.size), 0)
            self.assert_same(whole, torch.arange(self.size) + tensor if self.rank == 0 else torch.zeros(self.size))


class Messages(Case):
    def test_every_layout(self) -> None:
        for shape, form in itertools.product([(3, 2), (), (0,), (400, 300)], ["contiguous", "strided", "transposed"]):
            place = Placer(form)
            tensor, sent = place(values(99, shape)), place(values(self.rank, shape))
            operations = [dist.P2POp(dist.isend, sent, self.next), dist.P2POp(dist.irecv, tensor, self.previous)]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            self.assert_same(tensor, values(self.previous, shape))
            self.assertTrue(place.is_intact())

    def test_tags_and_any_source(self) -> None:
        if self.rank != 0:
            works = [dist.isend(values(self.rank + at, [5], dtype), 0, tag=at) for at, dtype in enumerate(TYPES)]
            self.assertTrue(all(work.wait() for work in works))
            dist.send(torch.tensor(self.rank), 0, tag=99)
            return
        for at, dtype in reversed(list(enumerate(TYPES))):
            tensor, sources = values(99, [5], dtype), []
            for _ in self.ranks[1:]:
                sources.append(dist.recv(tensor, tag=at))
                self.assert_same(tensor, values(sources[-1] + at, [5], dtype))
            self.assertCountEqual(sources, self.ranks[1:])
        for rank in reversed(self.ranks[1:]):
            self.assertEqual((dist.recv(tensor := torch.tensor(0), rank, tag=99), tensor.item()), (rank, rank))


class Groups(Case):
    def test_subgroups_are_made_destroyed_and_made_again(self) -> None:
        lists = [list(self.ranks[1:]), [0], [0, self.size - 1], list(self.ranks)]
        for _ in range(2):
            groups = [dist.new_group(members) for members in lists]
            for members, group in zip(lists, groups, strict=True):
                if self.rank in members:
                    dist.all_reduce(tensor := torch.tensor(1 << self.rank), group=group)
                    self.assertEqual(tensor.item(), sum(1 << rank for rank in members))
                    dist.broadcast(tensor := torch.tensor(self.rank), members[-1], group)
                    self.assertEqual(tensor.item(), members[-1])
                    dist.destroy_process_group(group)
                    self.assertRaisesRegex(ValueError, "closed", dist.barrier, group)

    def test_only_members_make_a_group(self) -> None:
        group = dist.new_group([0, self.size - 1], use_local_synchronization=True)
        if self.rank == 0:
            self.assertEqual(dist.recv(torch.zeros(1), group=group), self.size - 1)
        elif self.rank == self.size - 1:
            dist.send(torch.zeros(1), 0, group)
        else:
            # PyTorch names groups by how many a rank has made.
            dist.new_group([self.rank], use_local_synchronization=True)


class BadInput(Case):
    def test_it_is_refused_before_any_byte_moves(self) -> None:
        n, one, freed = self.size, torch.zeros(4), torch.zeros(9)[1:]
        freed.untyped_storage().resize_(0)
        rows, splits = torch.zeros(2 * n, 3), [2] * n
        refusals: list[tuple[str, Callable[[], object]]] = [
            ("needs", lambda: dist.all_gather_into_tensor(torch.zeros(4 * n + 1), one)),
            ("needs", lambda: dist.reduce_scatter_tensor(one, torch.zeros(4 * n - 1))),
            ("one type", lambda: dist.all_gather_into_tensor(torch.zeros(4 * n, dtype=torch.int32), one)),
            (f"has {n + 1} tensors", lambda: dist.all_gather([torch.zeros(4) for _ in range(n + 1)], one)),
            (r"shape \(5,\)", lambda: dist.all_gather([torch.zeros(5) for _ in range(n)], one)),
            (r"shape \(5,\)", lambda: dist.reduce_scatter(one, [torch.zeros(5) for _ in range(n)])),
            (r"shape \(5,\)", lambda: dist.scatter(one, [torch.zeros(5) for _ in range(n)], self.rank)),
            ("has 1 tensors", lambda: dist.gather(one, [one], self.rank)),
            ("has 1 tensors", lambda: dist.all_to_all([one], [one])),
            ("cannot share", lambda: dist.all_to_all_single(torch.zeros(n + 1), torch.zeros(n + 1))),
            ("add up", lambda: dist.all_to_all_single(rows, rows + 0, splits, [3] * n)),
            ("add up", lambda: dist.all_to_all_single(rows, rows + 0, [2 * n], splits)),
            ("add up", lambda: dist.all_to_all_single(rows, rows + 0, [5, -1, *splits[2:]], splits)),
            ("room for 4", lambda: dist.all_to_all_single(torch.zeros(2 * n, 2), rows)),
            ("not defined for float32", lambda: dist.all_reduce(one, ReduceOp.BAND)),
            ("not defined for bool", lambda: dist.all_reduce(one.bool(), ReduceOp.AVG)),
            ("not defined for complex", lambda: dist.reduce(one * 1j, 0, ReduceOp.MAX)),
            ("SUM or AVG", lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX)),
            ("sparse", lambda: dist.broadcast(one.to_sparse(), 0)),
            ("meta", lambda: dist.all_reduce(one.to("meta"))),
            ("expanded", lambda: dist.all_reduce(one.expand(2, 4))),
            ("freed", lambda: dist.all_reduce(freed)),
            ("freed", lambda: dist.all_reduce_coalesced([one, freed])),
            ("out of range", lambda: dist.broadcast(one, n)),
            ("out of range", lambda: dist.isend(one, n)),
            ("negative", lambda: dist.irecv(one, -1)),
            ("tag", lambda: dist.isend(one, self.next, tag=-1)),
        ]
        dist.barrier()
        before = self.bytes_sent()
        for text, call in refusals:
            with self.subTest(text):
                self.assertRaisesRegex((ValueError, TypeError), text, call)
        self.assertEqual(self.bytes_sent(), before)
        dist.all_reduce(one.add_(1))
        self.assertEqual(one.tolist(), [n] * 4)
        self.assertGreater(self.bytes_sent(), before)
