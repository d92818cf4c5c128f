"""What a tier costs a month, worn-out drives included."""

from ucm.base.sizes import GIB
from ucm.planner.deployment import Deployment
from ucm.planner.hardware import Hardware

HOURS_A_MONTH = 730

_RATED_YEARS = 5  # the time that a drive's DWPD is stated for


def monthly_cost(deployment: Deployment, tier: str, size_bytes: int, written_bytes_per_day: float) -> float:
    """GPU memory costs its share of the GPU's rent. A drive that wears out early is bought again."""
    hardware = deployment.hardware
    if tier == "gpu":
        return size_bytes / deployment.accelerator.memory_bytes * hardware.gpu_price_per_hour * HOURS_A_MONTH
    if tier == "host":
        return size_bytes / GIB * hardware.host_price_per_gib / (12 * hardware.service_years)
    life_years = drive_life_years(hardware, size_bytes, written_bytes_per_day) or hardware.service_years
    return size_bytes / GIB * hardware.disk_price_per_gib / (12 * min(life_years, hardware.service_years))


def drive_life_years(hardware: Hardware, size_bytes: int, written_bytes_per_day: float) -> float | None:
    """None for drives that are not written."""
    if not written_bytes_per_day:
        return None
    return hardware.service_years * lasting_bytes_per_day(hardware, size_bytes) / written_bytes_per_day


def lasting_bytes_per_day(hardware: Hardware, size_bytes: int) -> float:
    """The daily writes under which drives of this size just last their time of service."""
    rated_bytes_per_day = size_bytes * hardware.drive_writes_per_day
    return rated_bytes_per_day * _RATED_YEARS / hardware.service_years / hardware.write_amplification
