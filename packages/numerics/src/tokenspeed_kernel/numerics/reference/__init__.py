"""Plain torch kernels of the lowest priority. They run on any device and never read a tensor on the host."""
