"""HistFactory XML with its histograms in ROOT files, with the meaning that ROOT gives it."""

from histforge.formats.xml.reading import read_xml
from histforge.formats.xml.saving import Layout
from histforge.formats.xml.writer import write_xml

__all__ = ["Layout", "read_xml", "write_xml"]
