"""Private. A decoding step over the chosen blocks of a batch of requests, in any engine's pages.

Shapes follow from the arguments' shapes alone, and no value is read back from an accelerator.
"""
