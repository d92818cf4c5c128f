from typing import Any, TypeAlias

from numpy.typing import NDArray

STATE_BYTES: int
MAX_NODES: int
SKETCH_BYTES: int

# Entries, heads, how many entries are filled, and the lengths of suffix that are indexed.
Text: TypeAlias = tuple[NDArray[Any], NDArray[Any], int, tuple[int, int, int]]
# The request's text, state, sketch and weights, the length of its prompt, and the size of the vocabulary.
Own: TypeAlias = tuple[Text, bytearray, bytes, bytes, int, int]
# The remembered text, its passages and their number, the verdicts, and the clock.
Remembered: TypeAlias = tuple[Text, NDArray[Any], int, NDArray[Any], int]

def link(text: Text, start: int, /) -> None: ...
def start(own: Own, memory: Remembered, /) -> None: ...
def commit(own: Own, memory: Remembered, count: int, /) -> float: ...
def draft(
    own: Own, memory: Remembered, nodes: int, depth: int, least_probability: float, branches: bool, /
) -> list[tuple[int, int, float]]: ...
