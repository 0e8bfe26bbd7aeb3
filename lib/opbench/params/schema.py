"""The pydantic models of a params file. `resolving` checks the names that depend on the ops."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from opbench.errors import UsageError, find_name
from opbench.params import parsers
from opbench.params.loader import RawParams, Unquoted
from opbench.profiling.compiler import select_architectures
from opbench.targets.cases import DEVICES, as_list, dtype_name
from opbench.timing.options import CLOCKS, DIRECTIONS
from opbench.validation.plan import PROPERTIES


class _BadKey(UsageError):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def _text(value: Any) -> str:
    if value is None or isinstance(value, (Mapping, list)) or not str(value).strip():
        hint = " (module:attribute takes no space after the colon)" if isinstance(value, Mapping) else ""
        raise UsageError(f"expected a name, not {'nothing' if value is None else value!r:.80}{hint}")
    return str(value).strip()


def _names(value: Any) -> list[Any]:
    """A list that is not empty, in which "a, b" is two names."""
    value = parsers.untupled(value)
    if not (items := parsers.names([value]) if isinstance(value, str) else as_list(value)):
        raise UsageError("the list is empty; give a value, or leave the key out")
    return items


def _one_of(kind: str, known: tuple[str, ...]) -> BeforeValidator:
    return BeforeValidator(lambda value: find_name(kind, _text(value).replace(" ", ""), known))


def _device(value: Any) -> str:
    kind, colon, index = _text(value).lower().partition(":")
    kind = find_name("device", kind, DEVICES)
    if colon and not (kind == "cuda" and index.isdecimal()):
        raise UsageError(f"expected auto, cpu, cuda, cuda:N or virtual, not {value!r}")
    return f"cuda:{int(index)}" if colon else kind


def _property(value: Any) -> str:
    return find_name("property", _text(value).replace("-", "_"), PROPERTIES)


def convert(value: Any) -> Any:
    """Convert unquoted numbers, true and false as JSON would, in values that no schema describes."""
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"[+-]?(0|[1-9](_?\d){0,30})", value):
        return int(value)
    is_float = re.fullmatch(r"[+-]?((\d+\.\d*|\.\d+)(e[+-]?\d+)?|\d+e[+-]?\d+)", value.lower())
    return float(value) if is_float else str(value)


def _wall_time(value: Any) -> float:
    """A Slurm time limit in seconds. As in sbatch, a bare number is minutes, and H:MM:SS is understood."""
    text = _text(value)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return parsers.seconds(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return parsers.seconds(text if text[-1].isalpha() else f"{text}min")


def _notebook(value: Any) -> Any:
    """A notebook's entry, for which its path alone may stand."""
    return value if isinstance(value, Mapping) else {"path": value}


Text = Annotated[str, BeforeValidator(_text)]
Whole = Annotated[int, BeforeValidator(parsers.size)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(parsers.size)]
Seconds = Annotated[float, BeforeValidator(parsers.seconds)]
Flag = Annotated[bool, BeforeValidator(parsers.flag)]
Share = Annotated[float, BeforeValidator(parsers.share)]
Passed = Annotated[dict[str, Any], BeforeValidator(convert)]
Dtype = Annotated[str, BeforeValidator(dtype_name)]
Names = BeforeValidator(_names)
Dtypes = Annotated[list[Dtype], Names]
Level = Annotated[str, _one_of("level of probes", ("quick", "full"))]
Directions = Annotated[list[Annotated[str, _one_of("direction", DIRECTIONS)]], Names]


class _Section(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise UsageError(f"expected keys and values ({', '.join(cls.model_fields)}), not {given!r:.60}")
        values: dict[str, Any] = {}
        for key, value in given.items():
            try:
                name = find_name("key", str(key).replace("-", "_"), cls.model_fields)
            except UsageError as error:
                raise _BadKey(key, str(error)) from None
            if name in values:
                raise _BadKey(key, f"duplicate key: {name!r} is already given")
            values[name] = value
        return {name: value for name, value in values.items() if value is not None}


class UserNotebook(_Section):
    path: Text
    parameters: Passed = Field(default_factory=dict)
    timeout: Seconds = 1800.0


class Slurm(_Section):
    partition: Text | None = None
    account: Text | None = None
    constraint: Text | None = None
    time: Annotated[float, BeforeValidator(_wall_time)] = 7200.0
    cpus: Positive | None = None
    memory: Text | None = None
    gpus: Annotated[int, Field(le=1), BeforeValidator(parsers.size)] | None = None
    max_parallel: Positive = 64
    max_wait: Annotated[float, BeforeValidator(_wall_time)] = 86400.0
    setup: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    sbatch: Passed = Field(default_factory=dict)


class OnCpu(_Section):
    """Values that replace the top-level keys of the same names when the run has no GPU."""

    leave_out: Annotated[list[Text], Names] | None = None  # backends
    dtypes: Dtypes | None = None
    probes: Level | None = None
    directions: Directions | None = None
    budget: Seconds | None = None
    compile_shapes: Whole | None = None


class Limits(_Section):
    """Bounds on a profile's counts. `profiling.measures` applies them."""

    max_registers: Whole | None = None
    max_spill_bytes: Whole | None = None
    max_shared_bytes: Whole | None = None
    min_occupancy: Share | None = None
    min_sector_efficiency: Share | None = None
    max_bank_conflicts: Whole | None = None
    max_traffic: Annotated[float, BeforeValidator(parsers.factor)] | None = None
    max_host_waits: Whole | None = None


class Profiling(_Section):
    """What to profile. What is left out follows from the top-level keys."""

    enabled: Flag = True
    arch: Annotated[list[str], BeforeValidator(select_architectures), Names] | None = None
    backends: Annotated[list[Text], Names] | None = None
    dtypes: Dtypes | None = None
    shapes: Any = Field(default_factory=dict)
    directions: Directions | None = None
    limits: Limits = Field(default_factory=Limits)


def _profiling(value: Any) -> Any:
    """The section `profile`, for which true or false alone may stand."""
    if isinstance(value, Mapping):
        return value
    try:
        return {"enabled": parsers.flag(value)}
    except UsageError:
        keys = ", ".join(Profiling.model_fields)
        raise UsageError(f"expected true, false, or keys and values ({keys}), not {value!r:.60}") from None


class Params(_Section):
    """A whole params file. None stands for the default of `check` or `bench`."""

    ops: Annotated[list[Text], Names]
    dtypes: Dtypes | None = None
    backends: Annotated[list[Text], Names] | None = None
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    shapes: Any = Field(default_factory=dict)
    variants: dict[str, Any] = Field(default_factory=dict)
    calls: dict[str, Any] = Field(default_factory=dict)
    not_reproduced: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    timeout: Seconds = 120.0
    seed: Annotated[int, Field(lt=2**32), BeforeValidator(parsers.size)] = 0

    probes: Level = "quick"
    check_shapes: Any = Field(default_factory=dict)
    backward: Flag = True
    huge: Flag = False
    # None, not false: a run that was stored before these keys must have the same params as one without them.
    strict: Annotated[bool | None, BeforeValidator(lambda value: parsers.flag(value) or None)] = None
    require: Annotated[list[Annotated[str, BeforeValidator(_property)]], Names] | None = None

    gpu_shapes: Any = Field(default_factory=dict)
    directions: Directions | None = None
    clocks: Annotated[list[Annotated[str, _one_of("clock", CLOCKS)]], Names] | None = None
    budget: Seconds | None = None
    compile_shapes: Whole | None = None
    threads: Annotated[int, Field(ge=1, le=4096), BeforeValidator(parsers.size)] | None = None
    cache: Annotated[str, _one_of("cache state", ("warm", "cold"))] | None = None

    profile: Annotated[Profiling, BeforeValidator(_profiling)] | None = None  # None: only `pr` profiles

    notebooks: Annotated[
        list[Annotated[UserNotebook, BeforeValidator(_notebook)]], BeforeValidator(as_list)
    ] = Field(default_factory=list)
    on_cpu: OnCpu | None = None
    workers: Positive | None = None
    slurm: Slurm = Field(default_factory=Slurm)


def validate(raw: RawParams) -> Params:
    try:
        return Params.model_validate({} if raw.data is None else raw.data)
    except ValidationError as failure:
        error = failure.errors()[0]
    where, cause = error["loc"], error.get("ctx", {}).get("error")
    if isinstance(cause, _BadKey):
        raise raw.error((*where, cause.key), str(cause))
    if error["type"] == "missing":
        raise raw.error(where, "this key is required")
    if error["type"] == "dict_type":
        raise raw.error(where, f"expected names and their values, not {error['input']!r:.60}")
    raise raw.error(where, str(cause or error["msg"].replace("Input should", "it should")))
