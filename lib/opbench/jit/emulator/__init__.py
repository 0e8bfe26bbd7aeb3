"""Run CUDA and Triton kernels on the CPU, by executing the PTX that their compilers produce.

`ptx` loads and launches PTX with the C++ in core/. The `triton_*` modules take a Triton launch there.
"""
