"""Vendor-neutral ops for LLM inference. Each call runs the fastest correct kernel for its formats and device."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)
