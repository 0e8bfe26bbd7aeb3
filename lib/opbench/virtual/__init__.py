"""The virtual GPU: `cuda:0` tensors in host memory, with Triton and CUDA kernels emulated on them.

`activation` builds it and switches it on, and `startup` does so for another command's processes. Since that
happens inside `import torch`, the modules that it loads import the rest of opbench only when they are called.
"""
