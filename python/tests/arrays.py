"""One rank of a job on NumPy arrays, in a process where PyTorch cannot be imported."""

import sys

sys.modules["torch"] = None  # type: ignore[assignment]

import numpy  # noqa: E402
import weftlink  # noqa: E402
from numpy.testing import assert_array_equal, assert_raises_regex  # noqa: E402


def collectives(world: weftlink.Communicator, dtype: str, step: int) -> None:
    rank, size = world.rank, world.size
    everyone = numpy.random.default_rng(0).integers(0, 4, (size, size, 5)).astype(dtype)

    def placed(content: numpy.ndarray) -> numpy.ndarray:
        view = weftlink.zeros((*content.shape, step), dtype)[..., 0]
        view[...] = content
        return view

    own, total = placed(everyone[rank]), everyone.sum(0, dtype=dtype)
    world.allreduce(array := placed(own))
    assert_array_equal(array, total)
    world.reduce(own, array := placed(own), root=1)
    assert_array_equal(array, total if rank == 1 else own)
    world.scan(own, array)
    assert_array_equal(array, everyone[: rank + 1].sum(0, dtype=dtype))
    world.exclusive_scan(array := placed(own))
    assert_array_equal(array, everyone[: max(rank, 1)].sum(0, dtype=dtype))
    world.reduce_scatter(own, array[0])
    assert_array_equal(array[0], total[rank])
    world.broadcast(array := placed(own), 1)
    assert_array_equal(array, everyone[1])
    world.alltoall(own, array)
    assert_array_equal(array, everyone[:, rank])
    world.allgather(own, whole := placed(numpy.zeros_like(everyone)))
    assert_array_equal(whole, everyone)
    world.gather(own, whole := placed(numpy.zeros_like(everyone)), 1)
    assert_array_equal(whole, everyone if rank == 1 else 0)
    world.scatter(whole, array, 1)
    assert_array_equal(array, own)

    request = world.start_recv(array)
    world.send(own, (rank + 1) % size, 9)
    assert request.wait() == weftlink.Status((rank - 1) % size, 9, own.nbytes)
    assert_array_equal(array, everyone[rank - 1])


def main() -> None:
    with weftlink.init(timeout=120) as world:
        for dtype in ("bool", "uint8", "int64", "float16", "float32", "complex128"):
            for step in (1, 2):
                collectives(world, dtype, step)
        world.allreduce(greatest := numpy.array(world.rank), op=" Max")
        assert greatest == world.size - 1
        if world.rank < 2:
            assert world.subset([1, 0]).rank == 1 - world.rank
        four = numpy.zeros(4)
        assert_raises_regex(ValueError, "needs", world.allgather, four, numpy.zeros(5))
        assert_raises_regex(ValueError, "one of", world.allreduce, four, op="mean")
        assert_raises_regex(ValueError, "not defined", world.allreduce, four.astype(four.dtype.newbyteorder()))
        assert_raises_regex(ValueError, "read-only", world.recv, numpy.frombuffer(bytes(8)))
        assert_raises_regex(TypeError, "objects", world.send, four.astype(object), 0)
        assert_raises_regex(weftlink.Timeout, "tag 5", world.start_recv(four, world.rank, 5).wait, 0.01)
        (cancelled := world.start_recv(four, world.rank, 6)).cancel()
        while not cancelled.is_done():
            pass
        assert_raises_regex(weftlink.Error, "cancelled", cancelled.wait)
        world.barrier()
    assert_raises_regex(ValueError, "closed", world.barrier)
    print(f"rank {world.rank} passed")


main()
