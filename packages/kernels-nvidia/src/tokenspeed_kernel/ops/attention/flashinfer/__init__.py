"""Attention through FlashInfer, on Hopper. `mend` turns what FlashInfer returns into the op's answer."""
