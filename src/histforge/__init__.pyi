# The public names. Type checkers read this file, and so does lazy_loader at run time.
from .errors import DigestError as DigestError
from .errors import FitError as FitError
from .errors import HistforgeError as HistforgeError
from .errors import HistforgeWarning as HistforgeWarning
from .errors import InputError as InputError
from .inference.asymptotics import CLs as CLs
from .inference.asymptotics import Discovery as Discovery
from .inference.calculators import cls as cls
from .inference.calculators import discovery as discovery
from .inference.calculators import upper_limit as upper_limit
from .inference.fit import Fit as Fit
from .inference.fit import fit as fit
from .inference.hypothesis import asimov_data as asimov_data
from .inference.hypothesis import statistic as statistic
from .inference.limits import UpperLimit as UpperLimit
from .model import BinnedModel as BinnedModel
from .model import Model as Model
from .spec import Parameter as Parameter
from .workspace import Patch as Patch
from .workspace import PatchSet as PatchSet
from .workspace import Workspace as Workspace
from .workspace import load as load
from .workspace import load_patch as load_patch
from .workspace import load_patchset as load_patchset

__version__: str
