"""Holds a history to the promises in the docs. The simulator and the chaos run both use it."""
