"""Connectors translate an engine's calls. They hold no storage logic."""
