"""What only a client knows, and tells the daemon with its heartbeats: its misses, and how it makes its keys."""

import contextlib
import threading
from collections import Counter

from ucm.base.misses import Cause
from ucm.base.recipe import Recipe
from ucm.daemon.client.contact import Contact
from ucm.daemon.protocol.messages import RefusalError
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast

_MOST_RECIPES = 64


class Reports:
    """What a daemon has not taken is kept for the next, so the misses of an outage show after it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._missed_tokens = Counter[Cause]()
        self._recipes: dict[str, Recipe] = {}
        self._told: set[str] = set()  # the recipes that this run of the daemon has
        self._instance = b""

    def add_misses(self, tokens: Counter[Cause]) -> None:
        with self._lock:
            self._missed_tokens += tokens

    def add_recipe(self, recipe: Recipe) -> None:
        with self._lock:
            self._recipes[recipe.identity] = recipe
            if len(self._recipes) > _MOST_RECIPES:
                self._told.discard(oldest := next(iter(self._recipes)))
                del self._recipes[oldest]

    def unsent_counters(self) -> dict[str, int]:
        with self._lock:
            return {cause.counter: tokens for cause, tokens in self._missed_tokens.items()}

    def send(self, contact: Contact) -> None:
        with self._sending:
            with self._lock:
                if contact.instance != self._instance:
                    self._instance, self._told = contact.instance, set()
                missed = self._missed_tokens.copy()
                untold = {name: recipe for name, recipe in self._recipes.items() if name not in self._told}
            if missed or untold:
                tokens = {int(cause): count for cause, count in missed.items()}
                report = fast.Report(missed_tokens=tokens, recipes=map(Recipe.to_json, untold.values()))
                with contextlib.suppress(RefusalError):  # it would be refused at each heartbeat
                    contact.ask_on_own(report=report)
                with self._lock:
                    self._missed_tokens -= missed
                    self._told |= untold.keys()
