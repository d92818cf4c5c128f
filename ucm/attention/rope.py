"""Rotary position embedding, as a pure rotation."""

import torch


class Rope:
    """Channels pair up by halves, or side by side if `is_interleaved`. Those beyond the frequencies do not turn."""

    def __init__(self, frequencies: torch.Tensor, width: int, is_interleaved: bool = False) -> None:
        count = len(frequencies)
        firsts = torch.arange(count, device=frequencies.device) * (2 if is_interleaved else 1)
        seconds = firsts + (1 if is_interleaved else count)
        self.partners = torch.arange(width, device=frequencies.device)
        self.partners[firsts], self.partners[seconds] = seconds, firsts
        self._signed = torch.zeros(width, device=frequencies.device)  # radians for each position
        self._signed[firsts], self._signed[seconds] = -frequencies.float(), frequencies.float()

    @property
    def turns(self) -> bool:
        """False for a layer that tells no positions."""
        return bool(self._signed.any())

    def tables(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights of each channel and of its partner, [..., width] each."""
        angles = positions[..., None].float() * self._signed
        return angles.cos(), angles.sin()

    def rotate(self, vectors: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """[..., tokens, width], in float32. Negative positions undo a rotation."""
        return self.mix(vectors, *self.tables(positions))

    def mix(self, vectors: torch.Tensor, own: torch.Tensor, partner: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(vectors * own, vectors.gather(-1, self.partners.expand(vectors.shape)), partner)


def frequencies_of(table: torch.Tensor) -> torch.Tensor:
    """From [positions, cosines and then sines]. It may have 16 bits, so each doubled position refines them."""
    positions = [1 << bit for bit in range((len(table) - 1).bit_length())]
    cosines, sines = table[positions].cpu().double().chunk(2, -1)
    frequencies = torch.zeros_like(cosines[0])
    for position, angles in zip(positions, torch.atan2(sines, cosines), strict=True):
        frequencies += ((angles - frequencies * position + torch.pi) % (2 * torch.pi) - torch.pi) / position
    return frequencies.float()
