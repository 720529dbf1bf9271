"""Producers and workers under random faults, and a checker for what they recorded."""
