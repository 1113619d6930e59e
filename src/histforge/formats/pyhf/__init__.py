"""HistFactory workspaces in pyhf JSON."""

from histforge.formats.pyhf.reading import PyhfReading

__all__ = ["PyhfReading"]
