"""Runs a user's policies in turn, and checks what each returns."""

from collections import Counter
from collections.abc import Mapping

import attrs

from inprocess import _text
from inprocess.compose import Step
from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment._roster import RankAssignment, Roster
from inprocess.state import State

Keys = tuple[tuple[str, ...], ...]
"""One process's keys, for each policy of the chain."""

_LONGEST_KEYS = 4096


@attrs.frozen
class Chain:
    """The user's policies, applied in turn."""

    policies: tuple[Step, ...] = ()

    def keys(self, state: State, before: Keys = ()) -> Keys:
        keys = tuple(
            before[index]
            if before and getattr(policy, "keys_are_fixed", False)
            else _keys(policy, state)
            for index, policy in enumerate(self.policies)
        )
        if sum(len(key) for part in keys for key in part) > _LONGEST_KEYS:
            raise ValueError(f"A rank's policy keys may total {_LONGEST_KEYS} characters at most.")
        return keys

    def assign(self, roster: Roster, keys: Mapping[int, Keys]) -> Roster:
        """Raises `RestartAbort` if too few ranks are left, `RestartError` for a faulty policy."""
        healthy = len(roster.healthy)
        for index, policy in enumerate(self.policies):
            name = getattr(policy, "__name__", type(policy).__name__)
            own = {who: parts[index] for who, parts in keys.items() if index < len(parts)}
            try:
                result = policy(attrs.evolve(roster, keys=own))
                problem = _problem(roster, result)
            except Exception as error:
                raise RestartError(f"the policy {name} raised {_text.exception(error)}") from error
            if problem:
                raise RestartError(f"the policy {name} {problem}")
            roster = result
        if not roster.active:
            names = _text.one_line(", ".join(map(repr, self.policies)))
            raise RestartAbort(f"none of the {healthy} healthy ranks can be active under {names}")
        return roster


def _keys(policy: Step, state: State) -> tuple[str, ...]:
    return tuple(map(str, policy.keys(state))) if isinstance(policy, RankAssignment) else ()


def _problem(before: Roster, after: object) -> str | None:
    if not isinstance(after, Roster):
        return f"returned {type(after).__name__}, not a Roster"
    counts = Counter(after.order)
    if strangers := list(counts.keys() - set(before.order)):
        return f"named {_text.one_line(repr(strangers))}, which the roster does not hold"
    if twice := [who for who, count in counts.items() if count > 1]:
        return f"placed {_text.ranks(twice)} more than once"
    if revived := before.lost.intersection(after.healthy):
        return f"brought back the lost {_text.ranks(revived)}"
    if dropped := set(before.healthy) - counts.keys() - after.lost:
        return f"left out {_text.ranks(dropped)}; call discard() to remove a rank"
    return None
