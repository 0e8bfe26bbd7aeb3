"""CUDA kernels: compiled by NVRTC and launched on torch's current stream, or emulated on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from opbench.dispatch.devices import virtual_device
from opbench.jit import driver, nvrtc
from opbench.jit.emulator import session
from opbench.jit.emulator.cuda import EmulatedLibrary
from opbench.jit.geometry import Extent, Geometry
from opbench.jit.kernel import PLAIN_TYPES, SourceKernel

_EMULATED, _VIRTUAL = "emulated", "virtual"


class CudaKernel(SourceKernel):
    """One `__global__` function, compiled on first use and launched by calling it."""

    _type_names: ClassVar = {**PLAIN_TYPES, torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}

    def build(self) -> None:
        """Compile and load now: for the CPU inside `emulate()`, else for the current GPU."""
        if session.current():
            self._emulated()
        elif gpu := virtual_device():
            self._build_for_virtual(gpu.capability)
        else:
            self._native(self._device_index([]))

    def compile(self, capability: int) -> bytes:
        """The cubin for a compute capability such as 90. Needs no GPU."""
        return self._binary(capability).image

    def __call__(
        self, *args: Any, grid: Extent, block: Extent, shared_bytes: int = 0, template: Any = ()
    ) -> None:
        """Launch on the tensors' device. An empty grid does nothing."""
        instance = self._instance(template)
        geometry = Geometry.checked(grid, block, shared_bytes)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        emulation = None if any(tensor.is_cuda for tensor in tensors) else session.current()
        packed = self._signature.pack(args, on_cpu=emulation is not None)
        if 0 in geometry.grid:
            return
        if emulation:
            self._emulated_launch(instance, geometry, packed, args)()
        elif gpu := virtual_device():
            self._build_for_virtual(gpu.capability)
            gpu.launch(self._emulated_launch(instance, geometry, packed, args), tensors)
        else:
            index = self._device_index(tensors)
            stream = torch.cuda.current_stream(index).cuda_stream
            driver.device(index).launch(self._native(index)[instance], geometry, stream, packed)

    def _emulated_launch(
        self, instance: str, geometry: Geometry, packed: bytes, args: Sequence[Any]
    ) -> Callable[[], None]:
        session.admit_cuda(self.name, math.prod(geometry.grid))
        library = self._emulated()

        def run() -> None:
            with self._located():
                library.launch(instance, geometry, packed, self._signature.tensors(args))

        return run

    def _build_for_virtual(self, capability: int) -> None:
        """Compile with NVRTC and then for the emulator, whose compiler accepts more than a GPU's does."""
        if _VIRTUAL not in self._loaded:
            self._loaded[_VIRTUAL] = self._binary(capability)
        self._emulated()

    def _device_index(self, tensors: Sequence[torch.Tensor]) -> int:
        indices = {tensor.get_device() for tensor in tensors}
        if len(indices) > 1:
            raise ValueError(f"{self.name}: the tensors are on different GPUs: {sorted(indices)}")
        if not indices and not torch.cuda.is_available():
            raise RuntimeError(f"{self.name} needs a CUDA device, or `with opbench.jit.emulate():`")
        return indices.pop() if indices else torch.cuda.current_device()

    def _binary(self, capability: int) -> nvrtc.Binary:
        functions = list(self._instances.values())
        with self._located():
            return nvrtc.compile_cuda(self.name, self._checked_text(), functions, capability, self._flags)

    def _native(self, index: int) -> dict[str, Any]:
        if index not in self._loaded:
            device = driver.device(index)
            self._loaded[index] = device.load(self._binary(device.capability))
        return self._loaded[index]

    def _emulated(self) -> EmulatedLibrary:
        if _EMULATED not in self._loaded:
            functions = list(self._instances.values())
            with self._located():
                self._loaded[_EMULATED] = EmulatedLibrary(
                    self.name, self._checked_text(), functions, self._flags
                )
        return self._loaded[_EMULATED]
