"""The agent's thread that keeps the pulse, and follows a phone's temperature."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from autotune.backend.relay.keeper import Keeper
from autotune.backend.relay.session import LinkLost, RelayDied
from autotune.backend.wire import Header, Op
from autotune.model.thermal import Reading

_PULSE_S = 2.0
_HOLD_S = 180.0
"""A search waits this long for a phone to cool. Then it goes on, as its anchor takes out the clock."""


class Watch:
    """`tell` gets each message for the command, and None when the link is lost."""

    def __init__(self, keeper: Keeper, tell: Callable[[Header | None], None]) -> None:
        self._keeper, self._tell = keeper, tell
        self._orders: SimpleQueue[Header] = SimpleQueue()
        self._hot_since: float | None = None
        self._tells, self._heard = True, False
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def holds(self) -> bool:
        """Whether trials should wait: for the first reading, or for the phone to cool."""
        since = self._hot_since
        return not self._heard or (since is not None and time.monotonic() < since + _HOLD_S)

    def order(self, header: Header) -> None:
        """A dropped item, or a request for a reading."""
        self._orders.put(header)

    def _sense(self) -> Reading:
        reading = self._keeper.pulse((), sense=True) or Reading()
        self._tells = reading != Reading() or self._keeper.place.target.android
        self._hot_since = (self._hot_since or time.monotonic()) if reading.throttled else None
        self._heard = True
        self._tell({"thermal": reading})
        return reading

    def _run(self) -> None:
        due, dropped = time.monotonic() + _PULSE_S, list[str]()
        try:
            self._sense()
            while True:
                with suppress(Empty):
                    order = self._orders.get(timeout=max(0.0, due - time.monotonic()))
                    if order["op"] == Op.DROP:
                        dropped.append(order["key"])
                    else:
                        self._tell({"id": order["id"], "reply": self._sense()})
                if time.monotonic() >= due:
                    # A board that tells nothing is not asked again: its cores may be what is timed.
                    self._keeper.pulse(dropped, sense=False)
                    if self._tells:
                        self._sense()
                    due, dropped = time.monotonic() + _PULSE_S, []
        except (LinkLost, RelayDied, ValueError):  # the last, if the agent has hung up
            pass
        except Exception:
            self._tell({"bug": traceback.format_exc()})
        self._tell(None)
