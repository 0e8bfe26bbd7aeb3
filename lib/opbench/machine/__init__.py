"""Describe this machine's hardware, GPUs and memory, and control its allocator."""
