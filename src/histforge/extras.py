"""Optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from histforge.errors import HistforgeError


class MissingExtraError(HistforgeError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> Any:
    """Import a module, or say which extra of histforge brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{module} is needed here ({error}). Install histforge with its extra {extra!r}: "
            f'pip install ".[{extra}]" in a clone.'
        ) from error
