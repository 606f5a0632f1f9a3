"""What ranks exchange in version 1. The test plays the other rank, from kept bytes."""

import unittest
from unittest import mock

import torch
import torch.distributed as dist
import weftlink
from jobs import fork_ranks
from weftlink.torch._store import StoreAllgather


class Version1(unittest.TestCase):
    def test_the_keys_in_the_store(self) -> None:
        store, folder = dist.HashStore(), "weftlink-1/" + "61" * 16
        store.set(f"{folder}/1", b"bbbbbbbbbbbbbbbbone.")
        with mock.patch("secrets.token_bytes", lambda count: b"a" * count):
            self.assertEqual(StoreAllgather(store, 0, 2, timeout=60)(b"zero"), b"zeroone.")
        self.assertEqual(store.get("weftlink-1/1").decode(), folder)
        self.assertEqual(store.get(f"{folder}/all"), b"aaaaaaaaaaaaaaaazerobbbbbbbbbbbbbbbbone.")

    def test_the_notice_of_a_sparse_allreduce(self) -> None:
        kept = b"2 sparse all_reduce (SUM) of torch.float32 (3,), sparse in 1".ljust(256)

        def body(rank: int) -> None:
            if rank == 0:
                # Another shape ends the call once the notices are read.
                with self.assertRaisesRegex(weftlink.Mismatch, r"rank 1's is sparse all_reduce .* \(4,\)"):
                    dist.all_reduce(torch.tensor([1.0, 0.0, 2.0]).to_sparse())
            else:
                notices = torch.empty(512, dtype=torch.uint8)
                own = torch.tensor(list(kept.replace(b"(3,)", b"(4,)")), dtype=torch.uint8)
                dist.all_gather_into_tensor(notices, own)
                self.assertEqual(bytes(notices[:256].tolist()), kept)

        fork_ranks(2, body)
