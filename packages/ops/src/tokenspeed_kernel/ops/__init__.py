"""The op families. Vendor packages add their kernel modules to these folders."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)
