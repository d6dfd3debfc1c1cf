"""`ts-wire call --url`."""

import json

import pytest

from tests.client.http.mocks import Frontend, Gateway
from ts_wire.cli.main import main


@pytest.fixture
def call(capsys):
    def call(*words):
        status = main(["call", *words])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return call


def test_each_worker_gets_a_line(servers, call):
    [engine], gateway = servers.frontends(1), servers.serve(Gateway(a=Frontend()))
    urls = ["--url", engine.url, "--url", gateway.url]
    status, lines, _ = call("update_weights_from_disk", *urls, "model_path=/a", "weight_version=4")
    assert status == 0 and lines == [
        {"worker": name, "success": True, "message": "done"}
        for name in (engine.url, f"http://a.invalid via {gateway.url}")
    ]
    engine.version = "3"
    status, lines, err = call("get_weight_version", *urls, "--token", "hunter2")
    assert [line["message"] for line in lines] == ["3", "4"] and "disagree" in err
    assert engine.tokens[-1] == "Bearer hunter2"


def test_every_failure_is_named_and_the_replies_are_kept(servers, call):
    [engine], dead = servers.frontends(1), [servers.closed_port() for _ in range(10)]
    status, lines, err = call("flush_cache", *[f"--url={url}" for url in (engine.url, *dead)])
    assert (status, [line["worker"] for line in lines]) == (1, [engine.url])
    assert all(f"{url}: cannot connect" in err for url in dead)


@pytest.mark.parametrize(
    ("words", "post"),
    [
        (["pause_generation"], ("pause_generation", {"mode": "wait"})),
        (["PauseSchedulerReqInput"], ("pause_generation", {"mode": "abort"})),
        (["abort_request", "rid=123"], ("abort_request", {"rid": "123"})),
        (["abort_request", "abort_all=true"], ("abort_request", {"abort_all": True})),
        (["newer", "depth=3", "--unchecked"], ("newer", {"depth": 3})),
    ],
)
def test_what_is_posted(servers, call, words, post):
    [engine] = servers.frontends(1)
    assert call(*words, "--url", engine.url)[0] == 0
    assert engine.posts == [post]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["is_paused"], "no HTTP route"),
        (["pause_generation", "mod=wait"], "nearest known one is 'mode'"),
        (["abort_request", "id=1"], "needs a rid"),
        (["flush_cache", "--engines", "2"], "binds nothing"),
        (["flush_cache", "--url", "node1:8001"], "http://HOST:PORT"),
    ],
)
def test_wrong_usage(servers, call, words, reason):
    [engine] = servers.frontends(1)
    status, _, err = call(*words, "--url", engine.url)
    assert status == 2 and reason in err and not engine.tokens
