"""The user's documents: workspaces, patches and patchsets."""

from histforge.workspace.patch import Patch, load_patch
from histforge.workspace.patchset import PatchSet, load_patchset
from histforge.workspace.workspace import Workspace, load

__all__ = ["Patch", "PatchSet", "Workspace", "load", "load_patch", "load_patchset"]
