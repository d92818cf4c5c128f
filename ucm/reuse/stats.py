"""What chunk reuse did for one prompt."""

from dataclasses import dataclass


@dataclass
class ReuseStats:
    """A token-layer is one token's way through one layer."""

    chunks: int = 0  # that were loaded, wholly or in part
    chunk_tokens: int = 0  # in them
    lost_chunks: int = 0  # that were found but could not be read back, and so were computed
    computed_token_layers: int = 0  # up to the first token, in all passes
    full_token_layers: int = 0  # that the prompt takes with no cache
    is_exact: bool = True  # whether the KV is that of a full prefill

    @property
    def computed_share(self) -> float:
        return self.computed_token_layers / max(1, self.full_token_layers)
