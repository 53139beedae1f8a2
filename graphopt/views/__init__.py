"""What a pass has to show in a report. Each module is named after its pass, states the data's form, and words it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def view_rows(name: str, view: Any) -> list[tuple[str, str]]:
    """The view of a user's own pass has no wording, and is left to the report's JSON."""
    module = f"{__name__}.{name}"
    return import_module(module).rows(view) if name.isidentifier() and find_spec(module) else []
