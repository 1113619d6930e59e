"""CLs, limits and p0 from published binned likelihoods.

Names are imported on first use, so that work on documents alone never loads torch.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
