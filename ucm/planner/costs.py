"""What GPUs and tiers cost, worn-out drives included."""

from ucm.base.sizes import GIB
from ucm.planner.hardware import Hardware
from ucm.planner.tiers import Tier

HOURS_A_MONTH = 730

_RATED_YEARS = 5  # the time that a drive's DWPD is stated for


def monthly_rent(hardware: Hardware, gpus: int) -> float:
    return gpus * hardware.gpu_price_per_hour * HOURS_A_MONTH


def price(hardware: Hardware, tier: Tier) -> float:
    """Of one copy. GPU memory comes with the GPUs."""
    price_per_gib = {
        "gpu": 0.0,
        "host": hardware.host_price_per_gib,
        "disk": hardware.disk_price_per_gib,
        "remote": hardware.remote_price_per_gib,
    }
    return tier.size_bytes / GIB * price_per_gib[tier.name]


def monthly_cost(hardware: Hardware, tier: Tier, written_bytes_per_day: float) -> float:
    """Of one copy. A drive that wears out early is bought again."""
    life_years = drive_life_years(hardware, tier.size_bytes, written_bytes_per_day) if tier.name == "disk" else None
    return price(hardware, tier) / (12 * min(life_years or hardware.service_years, hardware.service_years))


def drive_life_years(hardware: Hardware, size_bytes: int, written_bytes_per_day: float) -> float | None:
    """None for drives that are not written."""
    if not written_bytes_per_day:
        return None
    return hardware.service_years * lasting_bytes_per_day(hardware, size_bytes) / written_bytes_per_day


def lasting_bytes_per_day(hardware: Hardware, size_bytes: int) -> float:
    """The daily writes under which drives of this size just last their time of service."""
    rated_bytes_per_day = size_bytes * hardware.drive_writes_per_day
    return rated_bytes_per_day * _RATED_YEARS / hardware.service_years / hardware.write_amplification
