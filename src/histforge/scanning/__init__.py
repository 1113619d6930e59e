"""Many signals on one background."""
