"""The connector for vLLM: `--kv-transfer-config '{"kv_connector": "UCMConnector", ...}'`. See docs/vllm.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucm.connectors.vllm.connector import UCMConnector
    from ucm.connectors.vllm.proposer import UCMProposer

__all__ = ["UCMConnector", "UCMProposer", "register"]

VERSIONS = ("0.32", "0.33")


def register() -> None:
    """vLLM calls this in each of its processes, whether or not they use the connector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("UCMConnector", __name__, "UCMConnector")


def __getattr__(name: str) -> Any:
    if name not in ("UCMConnector", "UCMProposer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucm.connectors.options import check_version

    check_version("vllm", VERSIONS)  # before the imports that another version would break
    from ucm.connectors.vllm.connector import UCMConnector
    from ucm.connectors.vllm.proposer import UCMProposer

    return UCMConnector if name == "UCMConnector" else UCMProposer
