"""Statistics on any model."""
