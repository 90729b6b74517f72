"""DeepEP's low-latency dispatch and combine between threads, with the parameters and checks of its 2.1 `Buffer`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

topk_idx_t = torch.int64


class Group:
    """One rank's view of a process group whose ranks are threads."""

    def __init__(self, rank, barrier, board):
        self._rank, self._barrier, self._board = rank, barrier, board
        self.events = []

    def rank(self):
        return self._rank

    def size(self):
        return self._barrier.parties

    def all_gather(self, value):
        self._board[self._rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values


def on_ranks(ranks, work):
    """The results of `work(group)` on each rank."""
    barrier, board = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        try:
            return work(Group(rank, barrier, board))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    for future in sorted(futures, key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError)):
        future.result()
    return [future.result() for future in futures]


class Buffer:
    @staticmethod
    def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        return 8 * num_max_dispatch_tokens_per_rank * hidden * num_experts

    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24):
        assert low_latency_mode and len(set(group.all_gather(num_rdma_bytes))) == 1
        self.group, self.room, self.queue_pairs = group, num_rdma_bytes, num_qps_per_rank
        group.events.append("buffer")

    def low_latency_dispatch(
        self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, use_fp8=True, return_recv_hook=False
    ):
        capacity, ranks, hidden = num_max_dispatch_tokens_per_rank, self.group.size(), x.shape[1]
        local = num_experts // ranks
        assert not use_fp8 and x.dtype == torch.bfloat16 and x.is_contiguous()
        assert hidden in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192) and ranks * capacity % 4 == 0
        assert topk_idx.dtype == topk_idx_t and topk_idx.is_contiguous() and topk_idx.shape[1] <= 11
        assert len(x) == len(topk_idx) <= capacity < 512 and local * ranks == num_experts and local == self.queue_pairs
        assert self.room >= self.get_low_latency_rdma_size_hint(capacity, hidden, ranks, num_experts)
        # An id past the end, or a repeated one, writes outside an expert's slots.
        for ids in ([expert for expert in token if expert >= 0] for token in topk_idx.tolist()):
            assert len(set(ids)) == len(ids) and all(expert < num_experts for expert in ids)
        rows = x.new_full((local, ranks * capacity, hidden), math.nan)
        counts, sources = x.new_zeros(local, dtype=torch.int32), {}

        def receive():
            self.group.events.append("receive")
            for rank, (tokens, ids) in enumerate(self.group.all_gather((x, topk_idx))):
                for token, slot in torch.nonzero(ids // local == self.group.rank()).tolist():
                    expert = int(ids[token, slot]) % local
                    sources[rank, token, slot] = expert, int(counts[expert])
                    rows[sources[rank, token, slot]] = tokens[token]
                    counts[expert] += 1

        self.group.events.append("send")
        if not return_recv_hook:
            receive()
        return rows, counts, (sources, rows.shape), None, receive if return_recv_hook else None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out=None):
        sources, shape = handle
        assert x.dtype == out.dtype == torch.bfloat16 and x.shape == shape and out.shape == (len(topk_idx), shape[2])
        assert topk_weights.dtype == torch.float32 and topk_weights.shape == topk_idx.shape
        assert all(tensor.is_contiguous() for tensor in (x, topk_idx, topk_weights, out))
        total = torch.zeros_like(out, dtype=torch.float32)
        for returned in self.group.all_gather({source: x[place] for source, place in sources.items()}):
            for (rank, token, slot), row in returned.items():
                if rank == self.group.rank():
                    total[token] += topk_weights[token, slot] * row.float()
        return out.copy_(total), None, None
