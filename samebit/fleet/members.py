"""The replicas of a fleet, and the state that they must have to serve."""

from samebit.fleet.replica import Phase, Replica
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.messages import RunnerInfo, State


class Members:
    """The replicas that have joined and not gone. The first that answers gives the fleet its `info` and its `state`."""

    info: RunnerInfo
    state: State

    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.is_founded = False
        self.has_changed = False  # the state, under this tokenizer manager
        self.has_halted = False  # likewise, by a pause or a release of memory
        self.last_error = ""

    @property
    def outage(self) -> str:
        """Why no request can be served. Empty if one can."""
        if any(replica.phase == "serving" for replica in self.replicas):
            return ""
        problems = (f"replica {replica.name} {replica.problem}" for replica in self.replicas if replica.problem)
        return f"no replica is serving: {next(problems, self.last_error or 'none has joined yet')}"

    def in_phase(self, phase: Phase) -> list[Replica]:
        return [replica for replica in self.replicas if replica.phase == phase]

    def holders(self) -> list[Replica]:
        """Those that have the state."""
        return self.in_phase("serving") + self.in_phase("draining")

    def candidates(self) -> list[Replica]:
        """Those that are joining, and lack nothing but what can be staged."""
        return [one for one in self.in_phase("joining") if one.is_ready and not (one.leaving or self.mismatch(one))]

    def found(self, first: Replica) -> None:
        self.info, self.state, self.is_founded = first.ready.runner_info, first.state, True

    def mismatch(self, replica: Replica) -> str:
        """What keeps it from ever serving in this fleet, in words. Empty if nothing does."""
        own, theirs = (
            Fingerprint.parse(self.state.system_fingerprint),
            Fingerprint.parse(replica.state.system_fingerprint),
        )
        assert own and theirs
        differences = [part for part in theirs.differences(own) if part != "other weights"]
        return " and ".join(differences) or self.other_flags(replica)

    def other_flags(self, replica: Replica) -> str:
        """The tokenizer manager checks requests against these."""
        own, theirs = self.info, replica.ready.runner_info
        flags = {
            "--dtype": own.dtype != theirs.dtype,
            "--enable-return-routed-experts": own.routes != theirs.routes,
            "--enable-lora or --max-lora-rank": own.max_lora_rank != theirs.max_lora_rank,
        }
        return next((f"another {flag}" for flag, differs in flags.items() if differs), "")
