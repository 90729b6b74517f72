"""Attention through FlashInfer, on Hopper."""
