"""The size of the weights in a model's folder, from headers alone."""

from pathlib import Path

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text
from ucm.planner.models.config import as_object
from ucm.planner.models.json_files import parse_object
from ucm.planner.numbers import parse_count

_MAX_LISTING_BYTES = 100 * MIB  # the format's own limit for a header
_LENGTH_BYTES = 8


def measure_weights(folder: Path) -> tuple[int, str] | None:
    """The bytes and their source. A folder may hold its weights twice, so only the files that load are counted."""
    if (folder / "model.safetensors").is_file():
        return _tensor_bytes(folder / "model.safetensors"), "safetensors"
    for path in (folder / "model.safetensors.index.json", folder / "pytorch_model.bin.index.json"):
        if not path.is_file():
            continue
        index = parse_object(read_text(path, _MAX_LISTING_BYTES), path)
        names = set(map(str, as_object(f"{path}: weight_map", index.get("weight_map")).values()))
        if names and names <= {shard.name for shard in folder.glob("*.safetensors")}:
            return sum(_tensor_bytes(folder / name) for name in names), "safetensors"
        if total := as_object(f"{path}: metadata", index.get("metadata")).get("total_size"):
            return parse_count(f"{path}: total_size", total), "index"
    if (folder / "consolidated.safetensors").is_file():
        return _tensor_bytes(folder / "consolidated.safetensors"), "safetensors"
    return None


def _tensor_bytes(path: Path) -> int:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not 0 < header_bytes <= _MAX_LISTING_BYTES:
            raise InvalidArgumentError(f"{path} is not a safetensors file; it may be a Git LFS pointer")
        header = parse_object(file.read(header_bytes), path)
    try:
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    except (TypeError, LookupError) as error:
        raise InvalidArgumentError(f"{path} has a tensor without offsets") from error
    return max((parse_count(f"{path}: an offset", end) for end in ends), default=0)  # the format allows no gaps
