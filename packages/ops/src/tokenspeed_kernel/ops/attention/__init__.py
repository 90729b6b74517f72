"""Attention over ragged batches and paged caches: multi-head (MHA, with any GQA ratio) and latent (MLA)."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["kernel_scope"]
