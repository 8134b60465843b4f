from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.causes import FaultAnalysis


def test_bystander_whose_word_overtakes_a_stalled_ranks_is_not_blamed():
    analysis = FaultAnalysis()
    analysis.reports = {0: m.Report(0, "broken", stalled=True), 1: m.Report(0, "broken")}
    analysis.first = 1
    cause, culprits = analysis.conclude(0, {})
    assert (cause.kind, culprits) == ("hang", set())
