"""Other libraries' models on tskernel's ops."""
