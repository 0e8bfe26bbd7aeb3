"""CUDA kernels: compiled by NVRTC and launched on torch's current stream, or emulated on the CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from opbench._compat.dispatcher import stream_getter
from opbench.architectures import Architecture, emulated
from opbench.dispatch import stub
from opbench.dispatch.devices import virtual_device
from opbench.jit import driver, nvrtc
from opbench.jit.cuda_code import CudaCode
from opbench.jit.emulator import recording, session
from opbench.jit.emulator.counts import Counts
from opbench.jit.emulator.ptx import Kernel, Module
from opbench.jit.emulator.spans import spans_of
from opbench.jit.geometry import Extent, Geometry
from opbench.jit.kernel import PLAIN_TYPES, SourceKernel
from opbench.jit.signature import SLOT_BYTES
from opbench.sources import on_behalf_of


class CudaKernel(SourceKernel):
    """One `__global__` function, compiled on first use and launched by calling it."""

    _type_names: ClassVar = {**PLAIN_TYPES, torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}

    def build(self) -> None:
        """Compile and load now: for the emulator inside `emulate()`, else for the current GPU."""
        if session.current():
            self._emulated(session.architecture())
        elif virtual_device():
            self._emulated(emulated())
        else:
            self._native(self._device_index([]))
            stub.load()

    def compile(self, capability: int) -> bytes:
        """The cubin for a compute capability such as 90. Needs no GPU."""
        return self._binary(capability).image

    def __call__(
        self, *args: Any, grid: Extent, block: Extent, shared_bytes: int = 0, template: Any = ()
    ) -> None:
        """Launch on the tensors' device. An empty grid does nothing."""
        launcher = self._launchers.get(template)
        if (
            launcher is not None
            and (status := launcher(args, grid, block, shared_bytes)) is not NotImplemented
        ):
            if status:
                raise driver.error_of("cuLaunchKernel", status)
            return
        instance = self._instance(template)
        geometry = Geometry.checked(grid, block, shared_bytes)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        emulation = None if any(tensor.is_cuda for tensor in tensors) else session.current()
        packed = self._signature.pack(args, on_cpu=emulation is not None)
        if 0 in geometry.grid:
            return
        if emulation:
            self._emulated_launch(instance, geometry, packed, args, session.architecture())()
        elif gpu := virtual_device():
            gpu.launch(self._emulated_launch(instance, geometry, packed, args, emulated()), tensors)
        else:
            self._native_launch(template, geometry, packed, self._device_index(tensors))

    def _native_launch(self, template: Any, geometry: Geometry, packed: bytes, index: int) -> None:
        """Launch through ctypes, and leave the instance's next launches on that GPU to the stub."""
        device, function = driver.device(index), self._native(index)[self._instance(template)]
        current_stream = stream_getter()
        device.launch(function, geometry, current_stream(index), packed)
        if compiled := stub.load():
            targets = self._loaded.setdefault(("targets", self._instance(template)), {})
            targets[index] = device.target(function)
            self._launchers[template] = functools.partial(
                compiled.launch_cuda, *self._signature.for_stub, targets, current_stream
            )

    def _emulated_launch(
        self, instance: str, geometry: Geometry, packed: bytes, args: Sequence[Any], target: Architecture
    ) -> Callable[[], None]:
        session.admit_cuda(self.name, math.prod(geometry.grid))

        def run() -> Counts | None:
            kernel, slots = self._emulated_kernel(instance, target), range(0, len(packed), SLOT_BYTES)
            arguments = [packed[at : at + n] for at, n in zip(slots, kernel.parameter_sizes, strict=True)]
            with self._located():
                return kernel.launch(instance, geometry, arguments, spans_of(self._signature.tensors(args)))

        return lambda: recording.run_launch(instance, geometry, lambda: self._code(instance), run)

    def _emulated_kernel(self, instance: str, target: Architecture) -> Kernel:
        if recording.is_lenient():  # ptxas may reject it for this architecture alone
            binary = self._code(instance).binary(target.capability, assemble=False)
            return Module(binary.ptx, target).kernel(binary.symbols[instance])
        module, symbols = self._emulated(target)
        return module.kernel(symbols[instance])

    def _device_index(self, tensors: Sequence[torch.Tensor]) -> int:
        indices = {tensor.get_device() for tensor in tensors}
        if len(indices) > 1:
            raise ValueError(f"{self.name}: the tensors are on different GPUs: {sorted(indices)}")
        if not indices and not torch.cuda.is_available():
            raise RuntimeError(f"{self.name} needs a CUDA device, or `with opbench.jit.emulate():`")
        return indices.pop() if indices else torch.cuda.current_device()

    def _binary(self, capability: int) -> nvrtc.Binary:
        functions = list(self._instances.values())
        with self._located(), on_behalf_of(self):
            return nvrtc.compile_cuda(self.name, self._checked_text(), functions, capability, self._flags)

    def _code(self, instance: str) -> CudaCode:
        if (key := ("code", instance)) not in self._loaded:
            self._loaded[key] = CudaCode(instance, self._checked_text(), self._flags, self._origin)
        return self._loaded[key]

    def _native(self, index: int) -> dict[str, Any]:
        if index not in self._loaded:
            device = driver.device(index)
            self._loaded[index] = device.load(self._binary(device.capability))
        return self._loaded[index]

    def _emulated(self, target: Architecture) -> tuple[Module, dict[str, str]]:
        """The module, and each instance's symbol in it."""
        if target not in self._loaded:
            binary = self._binary(target.capability)
            self._loaded[target] = Module(binary.ptx, target), binary.symbols
        return self._loaded[target]
