"""Drives the real store against a dictionary, on a drive that fails. docs/faults.md describes it."""
