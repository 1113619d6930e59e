from .mass_plane import exclusion as exclusion
