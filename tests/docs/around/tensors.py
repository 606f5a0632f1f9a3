# ruff: noqa: F821
import torch
import torch.distributed as dist
import weftlink.torch.kv

dist.init_process_group("weftlink")
rank = dist.get_rank()
term = torch.ones(1024, 512)
tokens = torch.ones(2, 7168, dtype=torch.bfloat16)
choices, weights = torch.arange(16).reshape(2, 8) * 16, torch.full((2, 8), 0.125)
experts = [lambda rows: 2 * rows] * 256
layers, received = torch.ones(3, 10, 64), torch.zeros(3, 10, 64)
decode = weftlink.torch.kv.Agent()
decode_pool, ticket, request_id = decode.register("cache", received), decode.ticket, 17

# block: pytorch.md#resharding-experts-and-kv-caches

assert rank < 2 or shard.equal(torch.full((512, 512), 2.0))
assert output.equal(2 * tokens)
while decode.next_event(60).tag != request_id:
    pass
assert received[:, :2].all() and not received[:, 2:].any()
dist.destroy_process_group()
print("passed")
