"""Defines a flag: its spellings, how its value is read, and which setting it fills."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Unneeded:
    """Read from a flag that changes nothing here."""

    reason: str


class Sets(dict[str, Any]):
    """Read from a flag that fills settings other than its own, or whose JSON value has unnecessary keys."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.unneeded_keys: dict[str, str] = {}
        """The keys that change nothing here, each with the reason."""

    def name_unneeded(self, keys: Iterable[str], reason: str) -> None:
        self.unneeded_keys |= dict.fromkeys(sorted(keys), reason)


@dataclass(frozen=True)
class Flag:
    """One flag of a command, on its command line or in its config file."""

    spelling: str
    """Names, then the value's placeholder: `--tensor-parallel-size -tp N`. A switch has none and gains a `--no-`
    form; `NAME...` takes several values, and `[N]` one or none."""
    read: Callable[[Any], Any] = bool
    """Takes the value's text, or a switch's bool. Returns the setting's value, `Sets` or `Unneeded`."""
    help: str = ""
    field: str = ""
    """The setting, where it is not the first name with underscores."""
    secret: bool = False

    @property
    def names(self) -> list[str]:
        return [part for part in self.spelling.split() if part.startswith("-")]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def setting(self) -> str:
        return self.field or self.name[2:].replace("-", "_")

    @property
    def placeholder(self) -> str:
        last = self.spelling.split()[-1]
        return "" if last.startswith("-") else last

    @property
    def kind(self) -> Literal["switch", "one", "optional", "several"]:
        if not self.placeholder:
            return "switch"
        if self.placeholder.endswith("..."):
            return "several"
        return "optional" if self.placeholder.startswith("[") else "one"
