"""Citations for the methods that were used."""

from histforge.citing.methods import Citations, citations
from histforge.citing.references import Reference

__all__ = ["Citations", "Reference", "citations"]
