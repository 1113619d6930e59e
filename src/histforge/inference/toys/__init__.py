"""Tests that take their distributions from pseudo-experiments."""
