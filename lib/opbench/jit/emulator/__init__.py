"""Run CUDA and Triton kernels on the CPU, for validation."""
