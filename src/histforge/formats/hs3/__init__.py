"""HistFactory likelihoods in HS3, the HEP Statistics Serialization Standard."""

from histforge.formats.hs3.points import with_point
from histforge.formats.hs3.reading import Hs3Reading
from histforge.formats.hs3.writer import write_hs3

__all__ = ["Hs3Reading", "with_point", "write_hs3"]
