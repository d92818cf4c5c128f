"""What drafting did for one request."""

from dataclasses import dataclass


@dataclass
class DraftStats:
    passes: int = 0  # of the model, after the one that read the prompt
    drafted_tokens: int = 0  # that the model was given to verify
    accepted_tokens: int = 0

    @property
    def tokens_per_pass(self) -> float:
        return 1 + self.accepted_tokens / max(1, self.passes)
