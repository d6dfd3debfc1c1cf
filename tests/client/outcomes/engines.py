"""Engines that move only when told to, and know what they really hold."""

from collections import deque
from dataclasses import replace

import ts_wire as w
from ts_wire.rules import states
from ts_wire.rules.states import REVISION_1, EngineState, Mode, WeightLoad

PARAMETERS = "abc"
GROUP = "weight_update_group"


def stamp_of(load):
    """Return the number of a load's swap, and its own within that. Each load carries them."""
    is_disk = isinstance(load, w.UpdateWeightFromDiskReqInput)
    return tuple(map(int, load.model_path.split("/")) if is_disk else load.shapes[0])


def written_by(load):
    return dict.fromkeys(getattr(load, "names", PARAMETERS), stamp_of(load))


class Rank:
    """One process. As in the real scheduler, a round answers the quick calls and then one load.

    Attributes:
        inbox: Requests, each with the function that takes its outputs.
        weights: For each parameter, the stamp of the load that wrote it.
        refuses: Unless 0, it says no to the call with this number, counted from now.
        refused: The numbers of the swaps of which it has refused a load.
    """

    def __init__(self, world, *, has_group):
        self.world = world
        self.state = EngineState(groups=frozenset([GROUP] if has_group else []))
        self.weights = dict.fromkeys(PARAMETERS, (0, 0))
        self.inbox, self.loads, self.jobs, self.held = deque(), deque(), {}, {}
        self.refuses, self.refused, self.is_frozen, self.on_drained = 0, set(), False, None

    @property
    def is_paused(self):
        return self.state.mode is not Mode.OPEN

    def run_round(self):
        """Return whether anything happened."""
        if self.is_frozen:
            return False
        if self.loads and self.loads[0][2]:
            return self._load()
        has_work = bool(self.inbox or self.loads or self.on_drained)
        while self.inbox:
            self._take(*self.inbox.popleft())
        has_work |= self._step()
        if self.loads:
            # From now on it is inside the load, and reads nothing until that is over.
            self.loads[0][2] = True
        return has_work

    def _take(self, request, emit):
        match request:
            case w.TokenizedGenerateReqInput():
                self.held[request.rid] = [request.sampling_params.max_new_tokens, 0, emit]
            case w.Abort() | w.AbortReq():
                for rid in getattr(request, "rids", None) or [request.rid]:
                    self.jobs.pop(rid, None), self.held.pop(rid, None)
            case w.GetInternalStateReq():
                told = {"weight_version": self.state.weight_version} if self.world.reports else {}
                emit(w.GetInternalStateReqOutput(internal_state=told))
            case _ if answer := states.answer_to_query(self.state, request):
                emit(answer)
            case _ if isinstance(request, WeightLoad):
                self.loads.append([request, emit, False])
            case _:
                self._switch(request, emit)

    def _switch(self, request, emit):
        decision, reply_type = states.decide(REVISION_1, self.state, request), request.reply_type()
        if decision.refusal or self._is_told_to_refuse():
            return emit(reply_type.refusal("no"))
        self.state = decision.state
        if decision.aborts:
            self.jobs |= self.held
            self.held = {}
            for rid in list(self.jobs):
                self._emit_row(rid, [], "abort")
        if decision.cancels:
            self._end_drain(success=False)
        if self.state.drain is request:
            self.on_drained = lambda success: emit(reply_type(success=success))
        else:
            emit(reply_type(success=True))

    def _is_told_to_refuse(self):
        self.refuses, is_due = max(0, self.refuses - 1), self.refuses == 1
        return is_due

    def _end_drain(self, *, success):
        on_drained, self.on_drained = self.on_drained, None
        on_drained(success)

    def _load(self):
        load, emit, _ = self.loads[0]
        stamp, written = stamp_of(load), written_by(load)
        refusal = states.decide(REVISION_1, self.state, load).refusal
        if hasattr(load, "names") and not refusal and stamp not in self.world.broadcasts:
            if self.world.may_broadcast(stamp):
                return False
            refusal, self.weights[load.names[0]] = "the broadcast broke off", (-1, -1)
        self.loads.popleft()
        if refusal or self._is_told_to_refuse():
            self.refused.add(stamp[0])
            emit(load.reply_type().refusal("no"))
            return True
        self.world.on_loading(self, stamp)
        self.weights |= written
        self.state = states.transition(REVISION_1, self.state, load).state
        emit(load.reply_type()(success=True, message=""))
        return True

    def _step(self):
        if not self.is_paused:
            self.jobs, self.held = self.jobs | self.held, {}
        stepped = [] if self.state.mode is Mode.FROZEN else list(self.jobs)
        for rid in stepped:
            length, count, _ = self.jobs[rid]
            # A token is the number of the swap whose label the weights have, or 0.
            token = int(self.state.weight_version.split(".")[0]) if self.state.weight_version else 0
            self._emit_row(rid, [token], "length" if count + 1 == length else "")
        if self.on_drained and not self.jobs:
            self.state = states.drained(REVISION_1, self.state)
            self._end_drain(success=True)
        return bool(stepped)

    def _emit_row(self, rid, tokens, reason):
        job = self.jobs.pop(rid) if reason else self.jobs[rid]
        job[1] += len(tokens)
        job[2](w.OutputRow(rid, tokens, reason, 1, job[1], 0, [], []))

    def join_group(self):
        self.state = replace(self.state, groups=frozenset([GROUP]))
