"""Setting two runs on one card side by side, as when they differ in the version of Triton."""

from __future__ import annotations

import copy

import attrs

from scoreboard.results import Run, Score


@attrs.frozen
class Change:
    """One row in both runs."""

    old: Score
    new: Score

    @property
    def speed(self) -> float:
        """The old time of the selected kernel over the new one."""
        return self.old.us["selected"] / self.new.us["selected"]


def _require_one_card(run: Run, other: Run) -> None:
    if run.device != other.device:
        raise ValueError(f"the runs are from different devices: {run.device} and {other.device}")
    if run.card and other.card and run.card != other.card:
        raise ValueError(f"the runs are from different devices: two cards of the model {run.device}")


def changes(old: Run, new: Run) -> list[Change]:
    """The rows in which our side has a time that counts in both. Raises ValueError if there is none."""
    _require_one_card(old, new)
    before = {s.row: s for s in old.rows if s.sound_time("selected")}
    if not (found := [Change(before[s.row], s) for s in new.rows if s.row in before and s.sound_time("selected")]):
        raise ValueError("no row has a time of ours in both runs")
    return found


def _with_best_peers(score: Score, other: Score | None) -> Score:
    score = copy.deepcopy(score)
    if other is None or "selected" in other.void:  # Its peers had no right answer to be checked against.
        return score
    for peer, us in other.peer_times().items():
        score.us[peer] = min(us, score.us.get(peer, us))
    failed, missing = other.failed_peers | score.failed_peers, dict.fromkeys(score.missing_peers + other.missing_peers)
    score.failed_peers = {peer: reason for peer, reason in failed.items() if peer not in score.us}
    score.missing_peers = [peer for peer in missing if peer not in score.us and peer not in failed]
    score.judge()
    return score


def with_best_peers(run: Run, other: Run) -> Run:
    """Our times in `run`, against each peer's better time of the two runs. Raises ValueError if they do not match."""
    _require_one_card(run, other)
    if not (run.plain_install and other.plain_install):
        raise ValueError("a file of format version 1 has other peers, some of which do only a part of the work")
    if not other.with_peers:
        raise ValueError("the run that should give the peers was made with --no-peers")
    others = {s.row: s for s in other.rows}
    return attrs.evolve(run, rows=[_with_best_peers(s, others.get(s.row)) for s in run.rows], with_peers=True)
