"""Build and launch C++ and CUDA kernels, and run CUDA and Triton kernels without a GPU."""

from opbench.jit.cpp import CppKernel
from opbench.jit.cuda import CudaKernel
from opbench.jit.emulator.switch import emulate
from opbench.jit.errors import BuildError, KernelFault
from opbench.jit.torch_compile import register_torch_compile

__all__ = ["BuildError", "CppKernel", "CudaKernel", "KernelFault", "emulate", "register_torch_compile"]
