"""How a target is written on a command line or in a params file: `PLACE[:OP][:KEY=VALUE]...`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from opbench.errors import UsageError, find_name

CANDIDATE = "candidate"  # the backend of a lone function, module or solution
_OPTIONS = ("inputs", "problem")
_FILE = re.compile(r"(.*?\.py)(?::(.*))?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Source:
    place: str  # a .py file, or a module's name
    op: str = ""
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Source":
        head, *settings = re.split(r":(?=\w+=)", text)
        place, op = match.groups("") if (match := _FILE.fullmatch(head)) else head.partition(":")[::2]
        options = {}
        for setting in settings:
            spelled, _, rest = setting.partition("=")
            key = find_name("option of a target", spelled, _OPTIONS)
            value, last = match.groups("") if (match := _FILE.fullmatch(rest)) else rest.partition(":")[::2]
            if key in options or not value or (op and last):
                raise UsageError(f"{text}: expected one op at most, and one value for {key}=")
            if key == "problem" and not is_file(value):
                raise UsageError(f"{text}: problem= takes a .py file")
            options[key], op = value, op or last
        return cls(place, op, options)

    def __str__(self) -> str:
        settings = (f"{key}={value}" for key, value in self.options.items())
        return ":".join([self.place, *filter(None, [self.op]), *settings])

    @property
    def files(self) -> list[Path]:
        return [Path(text) for text in (self.place, *self.options.values()) if is_file(text)]

    def moved(self, move: Callable[[Path], Path]) -> "Source":
        """The same, with each file's path passed through `move`."""

        def moved(text: str) -> str:
            return str(move(Path(text).expanduser())) if is_file(text) else text

        options = {key: moved(value) for key, value in self.options.items()}
        return replace(self, place=moved(self.place), options=options)


def without_op(text: str) -> str:
    """What the sources of all the ops in one file or module share."""
    return str(replace(Source.parse(text), op=""))


def is_file(place: str) -> bool:
    return place.lower().endswith(".py")
