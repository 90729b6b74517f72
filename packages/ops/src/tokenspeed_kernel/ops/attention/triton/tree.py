"""A tree of draft tokens as a mask. Its nodes are a request's last keys, and each row keeps one bit for each."""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import jit, tl


@jit()
def _entries(mask: tl.tensor, node: tl.tensor, first: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """[len(node), 32]: these rows of a request's mask from column `first` on, with zeros outside it."""
    column = (first + tl.arange(0, 32))[None, :]
    inside = (node[:, None] < nodes) & (column < nodes)
    return tl.load(mask + node[:, None] * nodes + column, mask=inside, other=0).to(tl.int32)


@jit()
def _word(entries: tl.tensor) -> tl.tensor:
    return tl.sum(entries << tl.arange(0, 32)[None, :], 1)


@jit()
def _in_window(mask: tl.tensor, depth: tl.tensor, first: tl.tensor, nodes: tl.tensor, behind: tl.tensor) -> tl.tensor:
    """For each row, which of the 32 nodes from `first` on are at most `behind` levels above it."""
    word = tl.full(depth.shape, -1, tl.int32)
    if behind < nodes:
        counts = tl.zeros((32, 32), tl.int32)
        for column in range(0, nodes, 32):
            counts += _entries(mask, first + tl.arange(0, 32), column, nodes)
        levels = tl.maximum(tl.sum(counts, 1) - 1, 0)
        word = _word((depth[:, None] - levels[None, :] <= behind).to(tl.int32))
    return word


@jit()
def load_tree(
    tree: tl.tensor, request: tl.tensor, node: tl.tensor, nodes: tl.tensor, behind: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """How far before the first node each row's keys start, and the words whose bits are the nodes that it sees."""
    mask = tree + request.to(tl.int64) * nodes * nodes
    count = tl.zeros(node.shape, tl.int32)
    given: tl.tuple = ()
    for word in tl.static_range(WORDS):
        entries = _entries(mask, node, 32 * word, nodes)
        count += tl.sum(entries, 1)
        given += (_word(entries),)
    depth = tl.maximum(count - 1, 0)
    words: tl.tuple = ()
    for word in tl.static_range(WORDS):
        words += (given[word] & _in_window(mask, depth, 32 * word, nodes, behind),)
    return tl.maximum(behind - depth, 0), words


@jit()
def allowed(words: tl.tuple, node: tl.tensor) -> tl.tensor:
    """[rows, keys], for keys that are these nodes. A key before the tree has a negative number, and is allowed."""
    bits = words[0][:, None]
    for word in tl.static_range(1, len(words)):
        bits = tl.where(node[None, :] >= 32 * word, words[word][:, None], bits)
    return (node < 0)[None, :] | ((bits >> (node & 31)[None, :]) & 1 != 0)
