"""The recipes of the engines that have used this store. With a disk, they outlast it."""

import json
import logging
import os
import threading
from pathlib import Path

from ucm.base.errors import InvalidArgumentError
from ucm.base.recipe import Recipe
from ucm.base.sizes import KIB
from ucm.storage_backends.nvme.folder import NEW_RECIPES_NAME, RECIPES_NAME

_log = logging.getLogger(__name__)

_MOST_BYTES = 1024 * KIB  # of one tenant's; its oldest go


class Recipes:
    """They only serve to explain misses, so a fault in their file costs nothing else."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / RECIPES_NAME if folder else None
        self._lock = threading.Lock()
        self._known: dict[tuple[str, str], Recipe] = {}  # by tenant and identity, the latest last
        self._written: set[tuple[str, str]] = set()  # since the opening. Engines that take turns write only once.
        try:
            for tenant, text in json.loads(self._path.read_bytes()) if self._path else []:
                recipe = Recipe.from_json(text.encode())
                self._known[tenant, recipe.identity] = recipe
        except (OSError, ValueError, TypeError, AttributeError, InvalidArgumentError) as error:
            _log.debug("no recipes were read: %s", error)

    def add(self, recipe: Recipe, tenant: str = "") -> None:
        key = tenant, recipe.identity
        with self._lock:
            was_latest = next(reversed(self._known), None) == key
            is_new = self._known.pop(key, None) != recipe
            self._known[key] = recipe
            if not is_new and (was_latest or key in self._written):
                return
            self._written.add(key)
            own = [each for each in self._known if each[0] == tenant]
            size_bytes = sum(len(self._known[each].to_json()) for each in own)
            while size_bytes > _MOST_BYTES:
                self._written.discard(oldest := own.pop(0))
                size_bytes -= len(self._known.pop(oldest).to_json())
            self._write()

    def of(self, tenant: str = "") -> list[Recipe]:
        """The latest first."""
        with self._lock:
            return [recipe for (whose, _), recipe in reversed(self._known.items()) if whose == tenant]

    def _write(self) -> None:
        if self._path:
            listed = [[tenant, recipe.to_json().decode()] for (tenant, _), recipe in self._known.items()]
            staged = self._path.with_name(NEW_RECIPES_NAME)
            try:
                with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                    json.dump(listed, file)
                staged.replace(self._path)
            except OSError as error:
                _log.warning("%s was not written: %s", self._path, error)
