"""The release that this code is."""

VERSION = "0.2.0"
