"""Private. Where bytes lie: mapped memory and NVMe. Backends know no policy and no tensors."""
