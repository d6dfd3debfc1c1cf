"""Scenarios of jobs and their rows."""

import msgpack

from ts_wire.capture import CapturedMessage, Timeline
from ts_wire.frames import ADD, CONTROL
from ts_wire.observer.request import ROWS_AFTER_ABORT
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.jobs import Job, prompt_of
from ts_wire.testing.check.reading import frames_of
from ts_wire.testing.check.scenarios.basis import (
    Scenario,
    SkipError,
    blame_job,
    expect_whole,
    fitting,
    needs_gateway,
    race,
)

_GATEWAY_ELEMENTS = 11
# What rounding may leave of the logarithm of a probability of 1.
_ROUNDING = 0.01


@Scenario
def registration(frontend: Frontend) -> None:
    """The gateway would accept the engine's registration."""
    needs_gateway(frontend)
    for index, (engine, frames) in enumerate(frontend.link.registrations.items(), 1):
        timeline = Timeline()
        timeline.feed(CapturedMessage(frames, None, "input", "engine", engine))
        for finding in timeline.findings():
            if finding.is_fault:
                frontend.blame(finding.rule, finding.text, index)


@Scenario
def streaming(frontend: Frontend) -> None:
    """Every rank streams exactly `max_new_tokens`, and counts them."""
    for tokens in 1, 2, 9:
        expect_whole(frontend, frontend.submit_to_all(tokens))


@Scenario
def not_streaming(frontend: Frontend) -> None:
    """A job that does not stream gets each token once too."""
    request = frontend.new_job(fitting(frontend, 53))
    request.stream = False
    expect_whole(frontend, [frontend.submit(request)])


@Scenario
def many_jobs(frontend: Frontend) -> None:
    """Jobs of different sizes that run together are kept apart."""
    jobs = []
    for number in range(8):
        request = frontend.new_job(1 + number * 5 % 8)
        request.input_ids = prompt_of(str(request.rid), 1 + 2 * number)
        jobs.append(frontend.submit(request, rank=number // 4))
    expect_whole(frontend, jobs)


@Scenario
def stop_token(frontend: Frontend) -> None:
    """A stop token ends a job, with the reason `stop`."""
    # The model is unknown, so the stop tokens come from what it makes of the same prompt.
    for _ in range(4):
        frontend.finished([first := frontend.submit(frontend.new_job(6))])
        stops = sorted({token for token in first.tokens[2:] if token >= 0})
        request = frontend.new_job(12, stop_token_ids=stops, ignore_eos=False)
        request.input_ids = first.request.input_ids
        frontend.finished([job := frontend.submit(request)])
        if set(stops) & set(job.tokens[:11]):
            if job.reason in ("length", "abort") and not frontend.breaches:
                blame_job(frontend, job, "wrong-finish", f"a stop token ended it with {job.reason}")
            return
    raise SkipError("the model never made one of the tokens that it had made before")


@Scenario
def logprobs(frontend: Frontend) -> None:
    """A job that asks for log probabilities gets one for each token."""
    requests = [frontend.new_job(5) for _ in range(3)]
    requests[0].return_logprob = requests[2].return_logprob = True
    requests[2].stream = False
    # One alone, and then one beside a job that wants none.
    frontend.finished([alone := frontend.submit(requests[0])])
    if alone.reason == "abort" and not alone.tokens:
        raise SkipError(f"the engine refuses to give them{alone.explanation}")
    expect_whole(frontend, [alone, *map(frontend.submit, requests[1:])])
    for index, row in alone.rows.items():
        if max(row.output_token_logprobs_val, default=0) > _ROUNDING:
            text = f"{max(row.output_token_logprobs_val):g} is not the logarithm of a probability"
            blame_job(frontend, alone, "logprob-mismatch", text, index)
            return


@Scenario
def abort(frontend: Frontend) -> None:
    """An aborted job falls silent, with no final row, and others go on."""

    def attempt(jobs: list[Job]) -> bool:
        [job] = jobs
        frontend.abort(job.rid, job.engine)
        frontend.sync()
        # While this one runs, a job that has survived would get too many rows.
        expect_whole(frontend, [frontend.submit(frontend.new_job(ROWS_AFTER_ABORT + 4))])
        if job.reason == "abort":
            blame_job(frontend, job, "output-after-abort", "it was aborted, and got a final row")
        return job.ended_at is None

    frontend.abort(str(frontend.new_job(1).rid), frontend.engine_of(0))
    race(frontend, [0], attempt)


@Scenario
def invalid_job(frontend: Frontend) -> None:
    """An invalid job is ended with `abort`, and gets no tokens."""
    requests = {"has a validation_error": frontend.new_job(2)}
    requests["has a validation_error"].validation_error = "the frontend found it invalid"
    # On the internal link, finding these is left to the frontend.
    if frontend.link.is_gateway:
        requests["has a top_p of 7"] = frontend.new_job(2, top_p=7.0)
        requests["has n=2"] = frontend.new_job(2, n=2)
        revision = frontend.observer.reporter.revision
        if revision is not None and not revision.takes_gateway_stop_strings:
            requests["has stop strings"] = frontend.new_job(2, stop=["never"])
    for flaw, request in requests.items():
        frontend.finished([job := frontend.submit(request)])
        if job.tokens or job.reason in ("stop", "length"):
            blame_job(frontend, job, "wrong-finish", f"it {flaw}, and was not aborted")


@Scenario
def other_layouts(frontend: Frontend) -> None:
    """A job may leave out trailing fields, as the gateway does, or have a newer peer's."""
    jobs = []
    for is_short in True, False:
        *type_byte, payload = frames_of(frontend.new_job(2), frontend.link.is_gateway)
        fields = msgpack.unpackb(payload)
        fields = fields[:_GATEWAY_ELEMENTS] if is_short else [*fields, None]
        job = frontend.send([*type_byte, msgpack.packb(fields)], frontend.engine_of(0))
        assert isinstance(job, Job)
        jobs.append(job)
    expect_whole(frontend, jobs)


@Scenario
def malformed_input(frontend: Frontend) -> None:
    """An engine on the gateway link outlives messages that it cannot read."""
    needs_gateway(frontend)
    _, payload = frames_of(frontend.new_job(2), is_gateway=True)
    unknown_operation = msgpack.packb(["NoSuchOperationReqInput", None, None])
    for frames in [ADD, payload[:-3]], [b"\x7f", payload], [ADD], [CONTROL, unknown_operation]:
        frontend.send(frames, frontend.engine_of(0))
    expect_whole(frontend, [frontend.submit(frontend.new_job(2))])
