"""Plain torch kernels of the lowest priority. They run on any device, and only attention's read values on the host."""
