"""What `patch` and `unpatch` did."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    class_name: str
    detail: str
    """The operator that the module runs on, or the reason why it was skipped."""


@dataclass
class Report:
    """Entries by module name, as in `named_modules()`. Printing it gives a summary by class."""

    replaced: dict[str, Entry] = field(default_factory=dict)
    skipped: dict[str, Entry] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for heading, entries in ("Replaced", self.replaced), ("Skipped", self.skipped):
            lines.append(f"{heading}: {len(entries)}")
            counts = Counter(entries.values())
            lines += [f"  {count} x {entry.class_name}: {entry.detail}" for entry, count in counts.items()]
        return "\n".join(lines)
