"""The random bits of `sample`, computed without overflow and apart from the reference's."""

import torch

_WORD, _HALF = 2**32, 2**16
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _multiply(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and low words of a product, from two parts of 48 bits."""
    low, high = word * (factor % _HALF), word * (factor // _HALF)
    return (high + (low >> 16)) >> 16, (low + (high << 16 & _WORD - 1)) & _WORD - 1


def philox(counter: list[torch.Tensor], key: list[torch.Tensor]) -> torch.Tensor:
    """Philox4x32-10, with its four words along a new last axis."""
    for turn in range(10):
        keys = [(word + turn * step) % _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
        (high0, low0), (high1, low1) = map(_multiply, counter[::2], _MULTIPLIERS)
        counter = [high1 ^ counter[1] ^ keys[0], low1, high0 ^ counter[3] ^ keys[1], low0]
    return torch.stack(counter, -1)


def _words(value: torch.Tensor) -> list[torch.Tensor]:
    return [value % _WORD, (value >> 32) % _WORD]


def block_bits(blocks: torch.Tensor, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """[..., 4]: the bits of tokens `4 * block` and the next three. The int64 arguments broadcast."""
    return philox([blocks, torch.zeros_like(blocks), *_words(offset)], _words(seed))


def uniforms(size: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """float64 [rows, size], for a seed and an offset of [rows, 1]."""
    bits = block_bits(torch.arange((size + 3) // 4, device=seed.device), seed, offset).flatten(1)[:, :size]
    return ((bits.double() + 0.5) / _WORD).clamp_max(1 - 2.0**-24)
