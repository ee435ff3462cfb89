"""Works out which allocations must go before a need fits, and so whether its wait will end by itself."""

from typing import NamedTuple

import numpy as np

from dashboard.explain.checks import Matcher
from dashboard.explain.fit import Lifetime
from dashboard.explain.table import Mask
from dashboard.facts import Verdict

VERDICTS = {Lifetime.ENDS: Verdict.CLEARS, Lifetime.UNSURE: Verdict.UNKNOWN}


class Outlook(NamedTuple):
    lifetime: Lifetime  # The need fits once every allocation of this lifetime or a shorter one has gone.
    nodes: Mask | None  # It then fits on these nodes. This is None if services would have to go.
    copies: int  # This many of its waiting copies fit once the work that ends by itself has ended.

    @property
    def verdict(self) -> Verdict:
        return VERDICTS.get(self.lifetime, Verdict.NEEDS_ACTION)


def outlook_of(matcher: Matcher) -> Outlook:
    """Takes away ever longer-lived allocations until there is room. A service needs room for all its copies at once."""
    wanted, (usable, _) = max(matcher.need.service_copies, 1), matcher.usable()
    by_itself = 0
    for lifetime in (Lifetime.ENDS, Lifetime.UNSURE, Lifetime.STUCK):
        if lifetime is not Lifetime.ENDS and not matcher.table.lifetimes[lifetime]:
            continue
        taken = matcher.current_occupancy(after=lifetime)
        if (nodes := matcher.with_room(usable, taken)) is not None:
            copies = 1 if wanted == 1 else min(matcher.copies_fitting(np.flatnonzero(nodes), taken), wanted)
            by_itself = copies if lifetime is Lifetime.ENDS else by_itself
            if copies == wanted:
                return Outlook(lifetime, nodes, by_itself)
    return Outlook(Lifetime.STAYS, None, by_itself)
