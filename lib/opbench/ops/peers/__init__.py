"""Other libraries' kernels as backends of the built-in ops."""
