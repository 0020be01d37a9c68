"""Carries out a trainer's commands between steps: pausing, releasing memory, and changing weights or adapters."""

import json
from collections.abc import Container

from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.config.settings import Settings
from samebit.protocol.commands import (
    Action,
    Continue,
    EndPause,
    GetHashes,
    LoadAdapter,
    Pause,
    Ping,
    ReleaseMemory,
    ResetCache,
    ResumeMemory,
    SetVersion,
    UnloadAdapter,
)
from samebit.protocol.messages import Command, CommandResult, Commit, Stage, State
from samebit.scheduler.adapters import Adapters, Names, with_adapters
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.pipeline import Pipeline
from samebit.scheduler.batching.policy import BatchPolicy
from samebit.scheduler.devices.host import fits
from samebit.scheduler.runner.interface import Runner
from samebit.scheduler.transfer.replication import Change, Replication
from samebit.scheduler.updates.job import Job
from samebit.scheduler.updates.staging import Staging
from samebit.scheduler.updates.updater import Updater


class Control:
    """The state that commands change, and the commands that are under way.

    A command is refused by InvalidRequest. Any other fault leaves the weights in doubt, so it ends the process.

    With `replication` it is one of a fleet. A command's Change is then only staged, until the fleet commits it.
    """

    def __init__(
        self,
        runner: Runner,
        pipeline: Pipeline,
        policy: BatchPolicy,
        kv_manager: KVManager,
        adapters: Adapters,
        settings: Settings,
        replication: Replication | None = None,
    ) -> None:
        base = State(settings.weight_version, settings.model_path, str(runner.fingerprinter.fingerprint()))
        self.state = with_adapters(base, adapters.loaded)
        self.jobs: dict[int, Job] = {}  # by the command's number
        self._adapters = adapters
        self._runner = runner
        self._pipeline = pipeline
        self._policy = policy
        self._kv_manager = kv_manager
        self._updater = Updater(runner.layout, self, settings.weight_update_timeout)
        self._replication = replication
        self._change: Change | None = None  # of the job that is ending, which returns only its message
        self._least_updates = self._least_changes = 0

    def start(self, command: Command) -> list[CommandResult]:
        self._least_updates, self._least_changes = map(
            max, command.least_counts, (self._least_updates, self._least_changes)
        )
        self.jobs[command.number] = self._carry_out(command.action)
        return self._resume(command.number)

    def finish_jobs(self) -> list[CommandResult]:
        return [done for number in list(self.jobs) for done in self._resume(number)]

    def end_session(self) -> None:
        """A fleet takes what a replica has not committed for lost, so it must never be served."""
        if self._replication:
            self._replication.commit(None)
            self._updater.forget_trainers()
            self._least_updates = self._least_changes = 0

    def swap(self, staging: Staging, version: str | None, suffix: str = "", path: str = "") -> str:
        """Makes the tensors the Change of the command that is ending."""
        updates = max(self.state.updates, self._least_updates) + 1
        state = replace(
            self.state,
            weight_version=(version or f"update-{updates}") + suffix,
            model_path=path or self.state.model_path,
            system_fingerprint=str(
                self._runner.fingerprinter.fingerprint(staging.hasher.hashes(self._runner.heartbeat))
            ),
            updates=updates,
        )
        self._propose(state, self._adapters.loaded, staging)
        return f"Now serving weight version {state.weight_version}."

    def _propose(self, state: State, names: Names, staging: Staging | None = None) -> None:
        state = with_adapters(replace(state, changes=max(state.changes, self._least_changes) + 1), names)
        self._change = Change(state, names, staging, self._adapters.by_digest)

    def _apply(self, change: Change, in_use: Container[str] = ()) -> None:
        if change.staging:
            self._write_weights(change.staging)
        self._adapters.serve(change.names, (one for digest, one in change.adapters.items() if digest in in_use))
        self.state = replace(change.state, paused=self.state.paused, released=self.state.released)

    def _write_weights(self, staging: Staging) -> None:
        """The one place where weights change. Nothing that the old ones computed is left, unless it is marked stale."""
        self._pipeline.drain()
        in_place = self.state.paused == "in_place"
        self._policy.retract(sequence for sequence in self._policy.admitted if not (in_place and sequence.decoding))
        for sequence in self._policy.waiting:
            sequence.restart_prompt()
        self._kv_manager.outdate(self._policy.admitted)
        self._runner.write_weights(staging.tensors)
        self._runner.fingerprinter.update(staging.hasher.hashes())

    def _resume(self, number: int) -> list[CommandResult]:
        try:
            next(self.jobs[number])
            return []
        except StopIteration as end:
            ok, message = True, end.value
        except InvalidRequest as error:
            ok, message = False, str(error).encode(errors="replace").decode()  # it may quote a file's name
        del self.jobs[number]
        change, self._change = self._change, None
        staged = None
        if change and self._replication:
            self._replication.staged[number], staged = change, change.state
        elif change:
            self._apply(change)
        return [CommandResult(number, ok, message, self.state, staged, not self._updater.buckets.is_idle)]

    def _carry_out(self, action: Action | Stage | Commit) -> Job:
        match action:
            case Ping():
                return ""
            case Pause():
                self._pipeline.drain()
                self._policy.retract(self._policy.admitted if action.mode == "retract" else [])
                self.state = replace(self.state, paused=action.mode)
                return "Generation is paused."
            case Continue():
                closed = "" if self._replication else self._updater.buckets.end_pause()
                if self._change:  # while the pause still says which sequences keep their pages
                    self._apply(self._change)
                    self._change = None
                self.state = replace(self.state, paused=None)
                return f"{closed} Generation continues.".lstrip()
            case EndPause():
                return self._updater.buckets.end_pause()
            case ResetCache():
                self._vacate_pool()
                return "The cache is empty."
            case ReleaseMemory():
                return self._release(action)
            case ResumeMemory():
                return self._take_back(action)
            case SetVersion():
                self._propose(replace(self.state, weight_version=action.version), self._adapters.loaded)
                return f"The weights are now version {action.version}."
            case GetHashes():
                return json.dumps(self._runner.fingerprinter.hashes, sort_keys=True)
            case LoadAdapter():
                names = yield from self._adapters.load(action)
                self._propose(self.state, names)
                return f"LoRA adapter '{action.name}' added successfully."
            case UnloadAdapter():
                names = yield from self._adapters.unload(action.name)
                self._propose(self.state, names)
                return f"LoRA adapter '{action.name}' removed successfully."
            case Stage():
                assert self._replication is not None
                self._change = yield from self._replication.gather(action)
                if self._change.staging:
                    self._updater.buckets.supersede()
                return ""
            case Commit():
                assert self._replication is not None
                if change := self._replication.commit(action.staged):
                    self._apply(change, action.in_use)
                return ""
        return (yield from self._updater.carry_out(action))

    def _vacate_pool(self) -> None:
        self._pipeline.drain()
        self._policy.retract(self._policy.admitted)
        self._kv_manager.cache.flush()

    def _release(self, asked: ReleaseMemory) -> str:
        if asked.pool:
            self._vacate_pool()
            self._runner.release_pool()
            self.state = replace(self.state, released=True)
        if not self.state.released:
            return "Nothing was released: the graphs go with kv_cache, and the weights with it or after it."
        if asked.weights and not fits(lambda: self._runner.move_weights(to_host=True)):
            raise InvalidRequest("the KV pool is released, but there is not enough host memory for the weights")
        return "The KV pool is released" + (", and the weights are in host memory." if asked.weights else ".")

    def _take_back(self, asked: ResumeMemory) -> str:
        if not self.state.released:
            return "Nothing is released."
        if (asked.weights or asked.pool) and not fits(lambda: self._runner.move_weights(to_host=False)):
            fits(lambda: self._runner.move_weights(to_host=True))  # the trainer may need what those that fitted took
            raise InvalidRequest("there is not enough free memory for the weights; free some and try again")
        if not asked.pool:
            return "Requests wait until kv_cache is resumed."
        if not fits(self._runner.restore_pool):
            self._runner.release_pool()
            raise InvalidRequest("there is not enough free memory for the KV pool; free some and try again")
        self.state = replace(self.state, released=False)
        return "The KV pool is back."
