"""Compile one specialisation of a Triton kernel to PTX, behind the build cache. ptxas is not run."""

import contextlib
import functools
import gc
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl

from opbench import architectures
from opbench._compat import triton_internals as internals
from opbench.jit.cache import cached
from opbench.jit.emulator import ptx, recording, session
from opbench.jit.emulator.patching import patched
from opbench.jit.emulator.triton_callers import with_callers
from opbench.jit.emulator.triton_constants import constants_of
from opbench.jit.errors import Unsupported
from opbench.jit.inputs import Inputs
from opbench.progress import heartbeat

_FACTS = ("name", "num_warps", "num_ctas", "shared", "global_scratch_size", "launch_cooperative_grid")


class Compiled(NamedTuple):
    kernel: ptx.Kernel
    threads: int
    shared_bytes: int
    is_cooperative: bool
    undefined_loads: list[str]  # the lines of masked loads of floats that have no `other=`


def compile_kernel(source: Any, target: Any, options: dict[str, Any], poisoned: bool = False) -> Compiled:
    """Raises what Triton raises on a card, or Unsupported. If `poisoned`, `other=` defaults to NaN."""
    with interpreted_functions_compiled(source.fn):
        backend = internals.compiler.make_backend(target)
        parsed = backend.parse_options(dict(options))
        key = [*cache_key(source, parsed), f"poisoned={poisoned}"]
        build = functools.partial(_build, source, backend, parsed, poisoned)
        path = cached(source.name, key, ".json", build).path
    facts, architecture = json.loads(path.read_text()), architectures.emulated(f"sm_{target.arch}")
    if facts["shared"] > architecture.shared_bytes and not recording.is_lenient():
        raise triton.OutOfResources(facts["shared"], architecture.shared_bytes, "shared memory")
    if (threads := 32 * facts["num_warps"]) > 1024:
        raise triton.OutOfResources(threads, 1024, "threads")
    if facts["num_ctas"] > 1:
        raise Unsupported("clusters of blocks (num_ctas)")
    if facts["global_scratch_size"] or facts["uses_tma"]:
        raise Unsupported("TMA, which tensor descriptors use on sm_90")
    try:
        module = ptx.Module(with_callers(facts["ptx"]), architecture, [Path(triton.__file__).parent])
        kernel = module.kernel(facts["name"])
    except ptx.MalformedPtx as error:
        with interpreted_functions_compiled(source.fn):
            triton.compile(source, target=target, options=options)  # raises if ptxas finds it wrong too
        raise Unsupported(f"PTX that it cannot read: {error.args[0]}") from None
    return Compiled(kernel, threads, facts["shared"], facts["launch_cooperative_grid"], facts["undefined"])


def cache_key(source: Any, options: Any) -> list[str]:
    """What a compile depends on. Unlike Triton's key it has the file's name, which the PTX holds."""
    variables = sorted(internals.library.get_cache_invalidating_env_vars().items())
    return [
        source.hash(),
        source.fn.fn.__code__.co_filename,
        repr(options),
        _compiler_version(),
        repr(variables),
        *constants_of(source.fn.fn),
    ]


def libraries_of(options: Any) -> Inputs:
    """The files of bitcode that a compile may link, such as libdevice."""
    paths = {str(path) for _, path in options.extern_libs}
    return Inputs({path for path in paths if Path(path).is_file()}, paths)


@contextlib.contextmanager
def lowered(
    source: Any, backend: Any, options: Any, metadata: dict[str, Any], last: str
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The code after Triton's stage `last`, and all the stages by name, which fill `metadata`.

    Code that is not text is valid only inside the block, since it does not keep its context alive.
    """
    heartbeat()
    context, stages = internals.ir.context(), dict[str, Any]()
    internals.ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    generator = backend.get_codegen_implementation(options)
    code = source.make_ir(backend.target, options, generator, backend.get_module_map(), context)
    metadata.update(vars(options), target=backend.target)
    for name in list(stages)[: list(stages).index(last) + 1]:
        code = stages[name](code, metadata)
    yield code, stages


def _build(source: Any, backend: Any, options: Any, poisoned: bool, output: Path) -> Inputs:
    metadata: dict[str, Any] = {}
    with (
        _watching_masked_loads(poisoned) as undefined,
        lowered(source, backend, options, metadata, "ptx") as (code, _),
    ):
        facts = {name: metadata.get(name) for name in _FACTS} | {"undefined": sorted(undefined)}
    output.write_text(json.dumps(facts | {"ptx": code, "uses_tma": bool(metadata.get("tensordesc_meta"))}))
    heartbeat()
    return libraries_of(options)


@contextlib.contextmanager
def _watching_masked_loads(poisoned: bool) -> Iterator[set[str]]:
    """Collects the lines at which the block compiles a masked load of floats that has no `other=`."""
    lines, load = set[str](), internals.Semantic and internals.Semantic.load

    def watched(semantic: Any, pointer: Any, mask: Any, other: Any, *rest: Any, **more: Any) -> Any:
        loaded = getattr(pointer.type.scalar, "element_ty", None)
        if mask is not None and other is None and loaded is not None and loaded.is_floating():
            place = re.search(r'([^"/]+)":(\d+)', str(semantic.builder.get_loc()))
            lines.add(":".join(place.groups()) if place else "an unknown line")
            other = semantic.to_tensor(math.nan) if poisoned else None
        return load(semantic, pointer, mask, other, *rest, **more)

    with patched([(internals.Semantic, "load", watched)] if load else []):
        yield lines


@functools.cache
def _compiler_version() -> str:
    """Triton's own key takes a second, since it hashes the whole library."""
    state = Path(internals.library.__file__).stat()
    return f"{triton.__version__} {state.st_size} {state.st_mtime_ns}"


class _InterpretedLayout(triton.KernelInterface):
    """As a first base, it lets an interpreted function's `__class__` be replaced."""


class CompiledTwin(_InterpretedLayout, triton.JITFunction):
    """The compiled form of a kernel that was defined under TRITON_INTERPRET."""


def twin_of(interpreted: Any) -> CompiledTwin:
    if "compiled_twin" not in vars(interpreted):
        interpreted.compiled_twin = CompiledTwin(interpreted.fn, **interpreted.kwargs)
        interpreted.compiled_twin.pre_run_hooks = interpreted.pre_run_hooks
    return interpreted.compiled_twin


@contextlib.contextmanager
def interpreted_functions_compiled(kernel: Any) -> Iterator[None]:
    """Make every function that was defined under TRITON_INTERPRET a `JITFunction`, if `kernel` may call one.

    They are changed in place, since kernels refer to them through globals, closures and arguments.
    """
    kind = internals.InterpretedFunction
    if not (
        isinstance(kernel, CompiledTwin) or isinstance(tl.sum, kind) or internals.knobs.runtime.interpret
    ):
        yield
        return
    with session.lock:
        functions = [(each, vars(each)) for each in gc.get_referrers(kind) if type(each) is kind]
        named = [(each.fn.__name__, each) for each, _ in functions if hasattr(tl.tensor, each.fn.__name__)]
        methods = [(tl.tensor, name, each) for name, each in named if each is getattr(tl, name, None)]
        try:
            for each, _ in functions:
                each.__dict__, each.__class__ = vars(twin_of(each)), CompiledTwin
            with patched(methods):
                yield
        finally:
            for each, attributes in functions:
                each.__dict__, each.__class__ = attributes, kind
