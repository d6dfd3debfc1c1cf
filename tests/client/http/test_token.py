"""The bearer token goes only to the URLs given, and appears nowhere."""

import json
import logging
import traceback

import pytest

import ts_wire as w
from tests.client.http.mocks import Frontend, Gateway, raw
from ts_wire.transport import CallError, Client

TOKEN = 'hunter2"\\/+x'


def everything_about(error):
    chain = [error, *getattr(error, "failures", {}).values()]
    for each in chain:
        chain += filter(None, [each.__cause__, each.__context__])
    return "".join(traceback.format_exception(error)) + repr([(e, vars(e)) for e in chain])


def test_it_comes_from_the_argument_or_the_environment(servers, monkeypatch):
    [engine] = servers.frontends(1)
    monkeypatch.setenv("TS_WIRE_TOKEN", "from-a-file\r\n")
    for token, header in (None, "Bearer from-a-file"), ("given", "Bearer given"), ("", None):
        engine.tokens.clear()
        with Client.http(engine.url, token=token) as client:
            client.call("flush_cache").wait()
        assert set(engine.tokens) == {header}


def test_it_goes_to_no_redirect_proxy_or_listed_worker(servers, monkeypatch):
    engine, elsewhere = servers.frontends(2)
    gateway = servers.serve(Gateway(a=Frontend()))
    gateway.facts["a"] = dict.fromkeys(["url", "base_url", "control_url"], elsewhere.url)
    engine.script["flush_cache"] = raw(307, b"", f"Location: {elsewhere.url}/flush_cache\r\n")
    for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, elsewhere.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    client = Client.http(engine.url, gateway.url, token=TOKEN)
    with client, pytest.raises(CallError, match=r"1 of 2 .* redirects are not followed"):
        client.call("flush_cache").wait()
    assert elsewhere.tokens == []


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"success": True, "message": f"hello {TOKEN}"}),
        (400, {"success": False, "message": json.dumps({"authorization": TOKEN})}),
        (401, {"message": "x" * 294 + TOKEN}),
        (500, TOKEN.encode()),
        raw(200, {"success": True}, f"X-Echo: {TOKEN}\r\n"),
        f"{TOKEN}\r\n\r\n".encode(),
    ],
    ids=["yes", "refusal", "cut", "text", "header", "no HTTP"],
)
def test_an_echo_is_hidden(servers, caplog, answer):
    [engine] = servers.frontends(1)
    engine.script["flush_cache"] = answer
    caplog.set_level(logging.DEBUG)
    with Client.http(engine.url, token=TOKEN) as client:
        handle = client.call("flush_cache")
        try:
            shown = repr(handle.wait())
        except CallError as error:
            shown = everything_about(error)
        shown += repr([client, vars(client), handle, vars(client._carrier)])
    assert "receive_response_headers" in caplog.text
    assert "hunter" not in shown + caplog.text


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("http://me:hunter2@127.0.0.1", None),
        ("http://127.0.0.1/?key=hunter2", None),
        ("http://127.0.0.1", "hunter2\nX: y"),
        ("http://127.0.0.1", "hunter2é"),
        ("http://127.0.0.1", b"hunter2"),
    ],
)
def test_a_misplaced_or_malformed_one_is_not_repeated(url, token):
    with pytest.raises(w.WireError) as caught:
        Client.http(url, token=token)
    assert "hunter" not in everything_about(caught.value)
