"""The protocol under seeded faults, and the races that have names."""

import math

import attrs
import pytest

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.rounds import Rounds
from inprocess._membership.protocol.coordinator import Coordinator
from inprocess._membership.protocol.election import Election, LostHost
from inprocess._membership.protocol.health import Health, LedgerEntry
from inprocess._membership.protocol.member import Member, Monitored
from inprocess._membership.protocol.quorum import LINE_LENGTH, Quorum, RollCall
from inprocess._membership.protocol.rules import Timing
from inprocess._membership.protocol.safe_points import SafePointChooser
from inprocess.rank_assignment import FilterCountGroupedByKey, MaxActiveWorldSize
from tests._membership import network, scenarios
from tests._membership.scenarios import SEEDS
from tests._membership.simulation import DEFAULTS, TIMING, Process, World


def first_failure(family, seeds):
    for seed in range(seeds):
        try:
            getattr(scenarios, family)(seed)
        except AssertionError as error:
            return f"{error}. Replay: python -m tests._membership.simulation {family} {seed}"
    return None


@pytest.mark.parametrize("share", [0.25, pytest.param(3, marks=pytest.mark.soak)])
@pytest.mark.parametrize("family", SEEDS)
def test_promises_hold(family, share):
    assert first_failure(family, int(SEEDS[family] * share)) is None


def test_a_monitor_that_a_withdrawing_candidate_resets_is_dialled_again():
    scenarios.hosts_one_by_one(50222)


def test_a_rival_that_only_a_dead_rank_knew_of_is_waited_out():
    """Rank 0 leads 1 and 2. Rank 2 leaves unnoticed, leads the rest, and dies."""
    world = running(range(6))
    world.unwinding = lambda process: 100 if process.rank == 1 else 0
    world.split([0, 1], others=[3, 4, 5])
    world.run_for(9)
    world.split([2], "outbound reject", [0, 1])
    world.run(until=lambda: world.processes[5].node.member.leader == world.processes[2].peer)
    world.processes[2].exit("killed")
    assert world.finish() == [3, 4, 5]


def test_leases_from_a_rival_that_died_before_it_was_missed_are_waited_out():
    """Rank 1 leads 2 and 3. Rank 3 leaves, leads 0 and 4, and dies; rank 4 brings that news."""
    world = running(range(5))
    world.unwinding = lambda process: 100 if process.rank == 0 else 0
    world.split([0], "reject", [1, 2])
    world.split([4], others=[1, 2], seconds=13.3)
    world.split([0], "reject", [3, 4], seconds=9)
    world.split([3], others=[4], seconds=9)
    world.run_for(9.9)
    world.split([3], "outbound reject", [1, 2])
    world.run_for(3.4)
    assert world.processes[0].node.member.leader.rank == 3
    world.split([0], others=[3, 4])
    world.processes[3].exit("killed")
    assert world.finish() == [1, 2, 4]


def test_rank_that_freezes_while_a_silent_host_is_waited_out_is_left_out_too():
    world = running(range(5))
    world.split([4])
    world.run_for(TIMING.notice)
    assert world.processes[2].state == "arrived"
    world.processes[2].pause(500)
    world.run_for(TIMING.fence + TIMING.barrier + TIMING.notice + TIMING.grace)
    assert [process.rank for process in world.live if process.training] == [0, 1, 3]
    world.finish()
    assert "did not answer a roll call" in world.processes[2].node.member.verdict.loss.text


@pytest.mark.parametrize("seed", [712204, 911181])
def test_rank_that_was_frozen_with_its_coordinator_enters_no_attempt_after_the_jobs_end(seed):
    scenarios.chaos(seed)


def test_a_seed_replays(capsys):
    traces = []
    for _ in range(2):
        scenarios.chaos(7, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert "Start" in traces[0]


def test_finds_a_missing_quorum_check(monkeypatch):
    monkeypatch.setattr(Quorum, "is_reached", lambda self: True)
    failure = first_failure("chaos", 300)
    assert "two rosters" in failure or "ran again" in failure


def test_finds_a_majority_that_does_not_wait_for_leases(monkeypatch):
    monkeypatch.setattr(Timing, "fence", property(lambda self: 0.0))
    assert "two rosters train" in first_failure("chaos", 1500)


def test_finds_mates_that_keep_their_lease_while_their_host_is_cut_off(monkeypatch):
    monkeypatch.setattr(Monitored, "last_answer", lambda self, line: math.inf)
    assert "two rosters train" in first_failure("coordinators_host", 300)


def test_finds_a_majority_that_counts_leases_from_its_own_last_answer(monkeypatch):
    monkeypatch.setattr(network, "PROBE", math.inf)
    assert "two rosters train" in first_failure("heavy_loss", 200)


def test_finds_a_majority_that_skips_the_wait_for_ranks_of_another_host(monkeypatch):
    def split():
        world = running([0, 1, 2, 3, 4])
        world.unwinding = lambda process: 100 if process.host == 1 else 0
        world.split([0, 1])
        return world.finish()

    def hasty(self, join, now, count=LostHost.count):
        count(self, join, now)
        self._absent.clear()

    assert split() == [2, 3, 4]
    monkeypatch.setattr(LostHost, "count", hasty)
    with pytest.raises(AssertionError, match="two rosters train"):
        split()


@pytest.mark.parametrize("seconds_away", [None, 2])
def test_finds_a_majority_that_overlooks_the_absence_of_a_voter(monkeypatch, seconds_away):
    def split():
        """Rank 1 leads. Ranks 4 and 5 leave it unnoticed, and give rank 0 a new lease."""
        world = running(range(6), timing=attrs.evolve(TIMING, barrier=math.inf))
        world.unwinding = lambda process: 100 if process.rank == 0 else 0
        world.split([0], others=[1, 2, 3])
        world.split([0], others=[4, 5], seconds=9)
        world.run_for(11)
        world.split([4, 5], "outbound reject", [1, 2, 3], seconds_away)
        if seconds_away:
            world.run_for(seconds_away - 0.5)
            world.split([4, 5], "outbound reject", [0])
        return world.finish()

    assert split() == ([1, 2, 3, 4, 5] if seconds_away else [0, 4, 5])
    if seconds_away:
        monkeypatch.setattr(Election, "_weigh_doubts", lambda *args: None)
    else:
        monkeypatch.setattr(RollCall, "completed_by", lambda *args: True)
    with pytest.raises(AssertionError, match="two rosters"):
        split()


def test_finds_replacements_that_vote_before_the_successors_know_of_them(monkeypatch):
    def outvote():
        """Host 0 is cut off with its replacements, just as it lets them in."""
        world = running([0, 1, 1, 1, 1], grow=True)
        for lost in world.processes[3:]:
            lost.exit("killed")
        world.run_for(1)
        world.split([0])
        for lost in world.processes[3:5]:
            world.replace(lost, host=0, line=(world.processes[0].peer,))
        return world.finish()

    assert outvote() == [1, 2]
    monkeypatch.setattr(Quorum, "enrol", lambda e, r, link: [e.voters.add(r), e.admit(r, link)])
    with pytest.raises(AssertionError, match="two rosters"):
        outvote()


def test_replacement_joins_without_a_restart_and_the_sixth_retires_the_rank():
    world = running([0, 0, 0], [MaxActiveWorldSize(2)])
    for _ in range(6):
        assert not world.processes[-1].node.member.applying
        world.processes[-1].exit("killed")
        world.replace(world.processes[-1])
        world.run_for(2)
    assert "retired" in world.processes[-1].node.member.verdict.loss.text
    assert world.finish() == [0, 1]
    assert list(world.rosters) == [0]


def test_ledger_outlives_the_coordinator():
    world = running([0, 0, 0, 0], [MaxActiveWorldSize(2)])

    def ledger():
        coordinator = next(p.node.coordinator for p in world.live if p.node.coordinator)
        return {slot: e.health.name for slot, e in coordinator.ledger.entries.items()}

    world.processes[3].exit("killed")
    world.run_for(1)
    assert ledger() == {3: "DEAD"}
    world.replace(world.processes[3])
    world.run_for(1)
    assert ledger() == {3: "STALE"}
    world.processes[0].exit("killed")
    world.run_for(1)
    assert ledger() == {0: "DEAD", 3: "HEALTHY"}
    assert world.processes[1].node.coordinator.ledger[3].replacements == 1


def test_finds_a_successor_that_forgets_completion(monkeypatch):
    def forgetful(self, join, now, joined=Coordinator._joined):
        joined(self, join, now)
        self._finished = False

    monkeypatch.setattr(Coordinator, "_joined", forgetful)
    with pytest.raises(AssertionError, match="ran again"):
        dies_while_sending(m.Release, after=2).finish()


def dies_while_sending(kind, after, hosts=(0, 0, 0, 0, 0), skip=0):
    """The coordinator is killed once `after` ranks were sent their `kind`, not counting `skip`."""
    world = World(0, hosts)
    world.work = lambda: 1
    world.settle()
    coordinator, sent = world.processes[0], []

    def send(link, message):
        Process.send(coordinator, link, message)
        sent.extend([message] * isinstance(message, kind))
        if len(sent) == after + skip:
            coordinator.sends_left = 0

    coordinator.send = send
    return world


@pytest.mark.parametrize("kind", [m.Stop, m.Update, m.Plan, m.Start])
@pytest.mark.parametrize("after", [1, 2, 4])
@pytest.mark.parametrize("hosts", [(0, 0, 0, 0, 0), (0, 1, 2, 3, 4)])
def test_coordinator_dies_after_some_ranks_saw_the_roster(kind, after, hosts):
    world = dies_while_sending(kind, after, hosts)
    world.strike(world.processes[3], "raise")
    assert world.finish() == [1, 2, 3, 4]


@pytest.mark.parametrize(("kind", "skip"), [(m.Finish, 0), (m.Finish, 4), (m.Release, 0)])
@pytest.mark.parametrize("hosts", [(0, 0, 0, 0, 0), (0, 1, 2, 3, 4)])
def test_coordinator_dies_after_some_ranks_heard_of_completion(kind, skip, hosts):
    world = dies_while_sending(kind, 3, hosts, skip)
    assert world.finish() == [1, 2, 3, 4]
    assert list(world.rosters) == [0]


def running(hosts, policies=(), **options):
    world = World(0, hosts, policies, **options)
    world.work = lambda: 200
    world.settle()
    world.run_for(1)
    return world


def test_successor_dies_while_taking_over():
    world = running([0, 1, 2, 3, 4])
    world.processes[0].exit("killed")
    world.run(until=lambda: world.processes[2].node.member.leader == world.processes[1].peer)
    world.processes[1].exit("killed")
    assert world.finish() == [2, 3, 4]


@pytest.mark.parametrize("silent", [0, 1])
def test_two_hosts_survive_the_silence_of_the_second_only(silent):
    world = running([0, 0, 1, 1])
    world.split([silent])
    assert world.finish() == [0, 1]


@pytest.mark.parametrize("timing", [TIMING, DEFAULTS])
@pytest.mark.parametrize(("others", "since"), [([], 0), ([2, 2], 1), ([], 80)])
def test_mate_of_a_dead_coordinator_has_its_whole_lease_to_find_the_next(timing, others, since):
    """The rest are busy until just before it ends. It is no matter that a spare's host was lost."""
    world = running([0, 0, 0, 0, 1, *others], [MaxActiveWorldSize(4)], timing=timing)
    if since:
        world.split([1])
        world.run_for(max(since, timing.silence - 2))
    for process in world.processes[2:]:
        process.pause(timing.lease - 2)
    world.processes[0].exit("killed")
    assert world.finish()[:3] == [1, 2, 3]


@pytest.mark.parametrize("timing", [TIMING, DEFAULTS])
def test_mate_on_a_host_that_is_cut_off_still_has_time_to_search(timing):
    world = running([0, 0, 1, 1, 2, 2], timing=timing)
    mate = world.processes[1].node.member
    world.split([0])
    world.run(until=lambda: mate.search)
    assert mate.search.deadline - world.clock.now >= timing.search


@pytest.mark.parametrize("monitored", [False, True])
def test_rival_that_leads_for_a_moment_does_not_lengthen_the_wait(monitored):
    world = running([0, 1, 2, 3, 4], timing=DEFAULTS)
    began = world.clock.now
    world.split([0])
    world.run(until=lambda: any(p.node.member.leader == p.peer for p in world.processes[1:]))
    rival = next(p for p in world.processes[1:] if p.node.member.leader == p.peer)
    if monitored:  # It sends the contacts, on which the successors dial it.
        rival.node.coordinator.send_contacts()
        world.run_for(1)
        assert rival.node.member.monitored.links
    for end in list(rival.ends.values()):
        world.network.send(end.other, "reset")
        world.network.send(end, "reset")
    world.run(until=lambda: 1 in world.rosters)
    assert rival.node._resigned
    assert world.started_at - began < scenarios.SILENT_HOST[DEFAULTS] + scenarios.ROUND_TRIPS


def test_minority_stops_even_if_it_holds_every_active_rank():
    world = running([0, 0, 1, 2, 3], [MaxActiveWorldSize(2)])
    world.split([0])
    assert world.finish() == [2, 3, 4]


@pytest.mark.parametrize("stuck", [0, 2])
def test_rank_that_never_arrives_is_left_out_at_barrier_timeout(stuck):
    world = running([0, 1, 2, 3])
    world.unwinding = lambda process: 900 if process.rank == stuck else 0
    world.strike(world.processes[1], "raise")
    began = world.clock.now
    assert world.finish() == [rank for rank in range(4) if rank != stuck]
    assert world.started_at - began == pytest.approx(TIMING.barrier + TIMING.grace, abs=1)


def test_frozen_coordinator_is_left_behind_and_cannot_lead_again():
    world = running([0, 1, 2])
    world.processes[0].pause(100)
    assert world.finish() == [1, 2]


def test_coordinator_that_its_own_policy_discards_hands_over_at_once():
    whole_host = FilterCountGroupedByKey(lambda state: state.initial_rank // 3, lambda n: n == 3)
    world = running([0, 0, 0, 1, 1, 1], [whole_host])
    world.processes[1].exit("killed")
    began = world.clock.now
    assert world.finish() == [3, 4, 5]
    assert world.started_at - began < 1


def test_line_of_successors_is_refilled_as_spares_die():
    world = running([0] * (LINE_LENGTH + 4), [MaxActiveWorldSize(1)])
    for rank in [*range(1, LINE_LENGTH + 1), 0]:
        world.processes[rank].exit("killed")
        world.run_for(0.5)
    assert world.finish() == [LINE_LENGTH + 1, LINE_LENGTH + 2, LINE_LENGTH + 3]


def test_cost_of_a_restart_grows_in_proportion(monkeypatch):
    import msgspec

    def cost(size):
        world, sizes = running([rank // 8 for rank in range(size)]), []

        def send(self, link, message, send=Process.send):
            sizes.append(len(msgspec.json.encode(message)))
            send(self, link, message)

        with monkeypatch.context() as patch:
            patch.setattr(Process, "send", send)
            world.processes[1].exit("killed")
            world.run(until=lambda: 1 in world.rosters)
        return len(sizes), sum(sizes)

    (few, small), (many, large) = cost(40), cost(400)
    assert many <= 12 * few
    assert large <= 12 * small


def drain(world, host, force=False):
    coordinator = next(p for p in world.live if p.node.coordinator)
    coordinator.do(coordinator.node.opened, 10**9, world.clock.now)
    coordinator.do(coordinator.node.received, 10**9, m.Drain(host, force=force), world.clock.now)


def test_drain_at_the_first_meeting_does_no_harm():
    world = World(0, [0, 1, 1])
    drain(world, "host0")
    assert world.finish() == [0, 1, 2]


def test_drain_waits_while_the_job_cannot_do_without_the_host():
    world = running([0, 0, 1])
    drain(world, "host0")
    world.processes[2].exit("killed")
    world.run_for(2)
    assert [process.rank for process in world.live] == [0, 1]
    new = world.replace(world.processes[2])
    assert world.finish() == [new.rank]


@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.parametrize("force", [False, True])
def test_only_a_forced_drain_takes_out_ranks_that_reach_no_safe_point(monkeypatch, host, force):
    monkeypatch.setattr(SafePointChooser, "parked", lambda *_: False)
    world = running([0, 0, 1, 1])
    drain(world, f"host{host}", force)
    world.run_for(2)
    assert {process.host for process in world.live} == {0, 1} - ({host} if force else set())
    assert {process.training[0] for process in world.live} == {int(force)}


@pytest.mark.parametrize("why", ["sick", "drained"])
def test_applicant_that_becomes_unfit_while_it_waits_is_not_let_in(why):
    world = running([0, 0, 1], grow=True)
    new = world.replace(world.processes[2], host=1)
    world.run_for(1)
    if why == "sick":
        new.do(new.node.say, m.Checked(LedgerEntry(Health.DEAD, "link")), world.clock.now)
        world.run_for(1)
    else:
        drain(world, "host1")
    world.processes[2].exit("killed")
    assert world.finish() == [0, 1]
    assert new.node.member.applying


def test_rank_that_comes_late_to_a_host_that_failed_is_left_out():
    world = World(0, [0, 1, 1])
    world.processes[2].pause(1)
    sick = world.processes[1]
    sick.do(sick.node.say, m.Checked(LedgerEntry(Health.DEAD, "mount"), "host"), 0.0)
    assert world.finish() == [0]


def test_finds_a_round_that_a_new_coordinator_fails_though_some_saw_it_complete(monkeypatch):
    def forgetful(self, known, now, take_over=Rounds.take_over):
        doubted = lambda past: m.PastRound(past.round, "in doubt")  # noqa: E731
        take_over(self, {rank: list(map(doubted, some)) for rank, some in known.items()}, now)

    monkeypatch.setattr(Rounds, "take_over", forgetful)
    assert "survivors disagree" in first_failure("groups_fail_alone", 900)


def test_finds_groups_that_stop_with_their_coordinator(monkeypatch):
    def stopping(self, *args, lose=Member._lose_leader):
        lose(self, *args)
        self.stop = m.Stop(loss=True)

    monkeypatch.setattr(Member, "_lose_leader", stopping)
    assert "an untouched group restarted" in first_failure("groups_fail_alone", 100)
