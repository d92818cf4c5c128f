"""vLLM hands a connector neither its worker nor its scheduler, but those are what make the connector."""

import inspect
from typing import Any

from ucm.base.errors import InvalidArgumentError


def caller_of_type(kind: type) -> Any:
    frame = inspect.currentframe()
    while frame:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    raise InvalidArgumentError(f"UCMConnector must be made by a subclass of vLLM's {kind.__name__}")
