"""The weight group over real gloo, on every link, with a failure at each step."""

import asyncio
import contextlib
import os
import socket
import threading
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ts_wire as w
from tests.client.http.mocks import Frontend, Servers
from tests.peers import engines
from tests.support import ROOT
from tests.test_docs import blocks
from tests.transport.support import PATIENCE, eventually, job, simulate
from ts_wire import transport as t
from ts_wire.protocol.methods import operation_named, request_named

HOST = "127.0.0.1"
OPTIONS = {"backend": "gloo", "bucket_bytes": 400, "timeout": PATIENCE}
JOIN, LOAD, LEAVE = METHODS = (
    "init_weights_update_group",
    "update_weights_from_distributed",
    "destroy_weights_update_group",
)


def model(number):
    """In buckets of 400 bytes: a and b; large; c and d."""
    return {
        "a": torch.full((5, 4), float(number), requires_grad=True),
        "b": (torch.arange(12).reshape(3, 4) + number).T,
        "large": torch.full((500,), number, dtype=torch.bfloat16),
        "c": torch.tensor(number, dtype=torch.float16),
        "d": torch.empty(0, 3),
    }


class Member:
    """One engine's model. `before` maps a method to what happens just before its next runs."""

    def __init__(self):
        self.weights, self.group, self.loads, self.before = {}, None, [], {}
        self._lock = threading.Lock()
        self.joins, self.patience = [], timedelta(seconds=10 * PATIENCE)

    def handle(self, method, request):
        # The mock frontend has a thread for each call, but an engine takes one at a time.
        with self._lock:
            self._handle(method, request)

    def _handle(self, method, request):
        if self.before.get(method) and (event := self.before[method].pop(0)):
            event()
        if method == LEAVE:
            self.group = None
        elif method == JOIN:
            self.joins.append((request.rank_offset, request.world_size))
            store = dist.TCPStore(
                request.master_address, request.master_port, timeout=timedelta(seconds=5)
            )
            store.set_timeout(self.patience)
            keys = dist.PrefixStore(f"{request.group_name}/" * 2 + "/cpu/", store)
            self.group = dist.ProcessGroupGloo(keys, *self.joins[-1], self.patience)
        else:
            self.loads.append(request)
            for name, dtype, shape in zip(
                request.names, request.dtype_names, request.shapes, strict=True
            ):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                self.group.broadcast(tensor, 0).wait()
                self.weights[name] = tensor

    def holds(self, weights):
        same = [torch.equal(self.weights[name], each) for name, each in weights.items()]
        return all(same) and list(self.weights) == list(weights)


def refuse():
    raise RuntimeError("out of memory")


class Fleet(contextlib.ExitStack):
    """A client and its engines. With three, gloo passes one engine's tensors through another."""

    def __init__(self, link, kind=t.Client):
        super().__init__()
        self.link, size = link, 1 if link == "internal" else 3
        self.members, self.endpoints = [Member() for _ in range(size)], {}
        self.options = OPTIONS | ({} if link == "gateway" else {"ranks": 1})
        if link == "http":
            servers = self.enter_context(Servers())
            self.frontends = [servers.serve(self._frontend(index)) for index in range(size)]
            self.client = kind.http(*(each.url for each in self.frontends))
        else:
            self.client = getattr(kind, link)(engines=size)
            for index in range(size):
                self._serve(index)
        self.callback(self.client._carrier.close)

    def group(self, **options):
        kind = t.WeightGroup if isinstance(self.client, t.Client) else t.AsyncWeightGroup
        return kind(self.client, HOST, **self.options | options)

    def kill(self, index):
        self.members[index].group = None
        if self.link == "http":
            raise ConnectionAbortedError
        self.endpoints[index].close(announce=False)
        raise RuntimeError("killed")

    def replace(self, index):
        self.members[index] = Member()
        if self.link == "http":
            self.frontends[index].version = "boot"
            return
        before = self.client._carrier.incarnations
        self.endpoints[index].close(announce=False)
        self._serve(index)
        name = index if self.link == "gateway" else None
        eventually(
            lambda: self.client._carrier.incarnations.get(name) not in (None, before.get(name))
        )

    def hold(self, weights):
        return all(each.holds(weights) for each in self.members)

    def _frontend(self, index):
        def route(method):
            def answer(body):
                try:
                    self.members[index].handle(method, request_named(method, body))
                except ConnectionAbortedError:
                    return b""
                except Exception as error:
                    return 400, {"success": False, "message": str(error)}

            return answer

        frontend = Frontend()
        frontend.script = {method: route(method) for method in METHODS}
        return frontend

    def _serve(self, index):
        member, at = self.members[index], self.client.addresses

        def step(running):
            for each in running:
                each.add(int(member.weights["c"]), 0.0)

        server = t.EngineServer(step, vocab_size=100, max_model_len=1 << 30)
        for method in METHODS:
            server.on(operation_named(method), partial(member.handle, method))
        if at.handshake:
            endpoint = t.EngineEndpoint.gateway(at.handshake, server.registration, index=index)
        else:
            endpoint = t.EngineEndpoint.internal(input=at.input, output=at.output)
        thread = threading.Thread(target=server.serve, args=[endpoint], daemon=True)
        thread.start()
        self.endpoints[index] = endpoint
        self.callback(thread.join, PATIENCE)
        self.callback(endpoint.close)


@pytest.fixture(autouse=True)
def on_loopback_and_with_no_thread_left():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield
    eventually(lambda: all(each.name != "ts-wire-weights" for each in threading.enumerate()))


@pytest.fixture(params=["internal", "gateway", "http"])
def link(request):
    return request.param


@pytest.fixture
def fleet(link):
    with Fleet(link) as fleet:
        yield fleet


def failure(function, *arguments, **options):
    with pytest.raises(t.SwapError) as caught:
        function(*arguments, **options)
    return caught.value


def repair(fleet, group):
    assert group.swap(model(9), "9")
    assert fleet.hold(model(9))


def test_a_model_reaches_every_engine_in_buckets(fleet):
    with fleet.group() as group:
        for number in 1, 2:
            assert group.swap(model(number), str(number)).unverified == ""
            assert fleet.hold(model(number))
    size = 1 + len(fleet.members)
    assert [each.joins for each in fleet.members] == [[(rank, size)] for rank in range(1, size)]
    assert [(each.names, each.weight_version) for each in fleet.members[0].loads[:3]] == [
        (["a", "b"], "1+partial"),
        (["large"], "1+partial"),
        (["c", "d"], "1"),
    ]
    assert all(each.group is None for each in fleet.members)
    assert not dist.is_initialized()


@pytest.mark.parametrize("link", ["internal"])
def test_a_generator_is_taken_one_bucket_at_a_time(fleet):
    alive, most = weakref.WeakSet(), 0

    def gather():
        nonlocal most
        for number in range(20):
            alive.add(tensor := torch.zeros(50))
            most = max(most, len(alive))
            yield str(number), tensor

    with fleet.group() as group:
        group.swap(gather(), "1")
    assert (most, len(fleet.members[0].loads), len(alive)) == (3, 10, 0)


def test_an_engine_refuses_to_join(fleet):
    fleet.members[0].before[JOIN] = [refuse]
    group = fleet.group()
    error = failure(group.__enter__)
    assert error.step == "group" and "out of memory" in str(error)
    assert [each.weights for each in error.fleet] == ["old"] * len(fleet.members)
    repair(fleet, group)
    group.close()


@pytest.mark.parametrize(("link", "bucket"), [("internal", 0), ("gateway", 2), ("http", 0)])
def test_an_engine_refuses_a_load_and_takes_no_part_in_its_broadcast(fleet, bucket):
    fleet.members[0].before[LOAD] = [None] * bucket + [refuse]
    with fleet.group() as group:
        error = failure(group.swap, model(1), "1")
        first = error.fleet[0]
        assert (error.step, first.weights) == ("load", "partial" if bucket else "refused")
        assert first.is_paused and "out of memory" in first.message
        for status, member in zip(error.fleet, fleet.members, strict=True):
            assert status.weights != "new" or member.holds(model(1))
        repair(fleet, group)


@pytest.mark.parametrize("method", [JOIN, LOAD])
def test_an_engine_dies(fleet, method):
    fleet.members[0].before[method] = [lambda: fleet.kill(0)]
    group = fleet.group()
    error = failure(group.swap, model(1), "1")
    assert error.step in (["group"] if method == JOIN else ["load", "broadcast"])
    assert "new" not in [each.weights for each in error.fleet]
    fleet.replace(0)
    repair(fleet, group)
    group.close()


@pytest.mark.parametrize("link", ["gateway"])
def test_an_engine_goes_silent(fleet, monkeypatch):
    may_go_on = threading.Event()
    with fleet.group() as group:
        monkeypatch.setattr(w.UpdateWeightsFromDistributedReqInput, "default_timeout", lambda _: 1)
        fleet.members[0].before[LOAD] = [lambda: may_go_on.wait(PATIENCE)]
        error = failure(group.swap, model(1), "1")
        assert (error.step, error.fleet[0].weights) == ("load", "unknown")
        monkeypatch.undo()
        may_go_on.set()
        repair(fleet, group)


def test_an_engine_is_replaced_between_two_swaps(fleet):
    with fleet.group() as group:
        group.swap(model(1), "1")
        fleet.replace(0)
        if fleet.link == "http":
            # Nothing tells of a restart until the engine is missing from a broadcast.
            assert failure(group.swap, model(2), "2").step in ("load", "broadcast")
        repair(fleet, group)


@pytest.mark.parametrize("link", ["http"])
@pytest.mark.parametrize(
    ("route", "step"), [("pause_generation", "pause"), ("continue_generation", "resume")]
)
def test_a_step_around_the_loads_is_refused(fleet, route, step):
    answers = iter([(500, {"success": False, "message": "busy"})])
    fleet.frontends[1].script[route] = lambda _: next(answers, None)
    with fleet.group() as group:
        assert failure(group.swap, model(1), "1").step == step
        repair(fleet, group)


@pytest.mark.parametrize("link", ["gateway"])
@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_the_trainer_fails_midway(fleet, fault):
    def gather():
        yield from list(model(1).items())[:4]
        raise fault

    with fleet.group() as group:
        with pytest.raises((t.SwapError, KeyboardInterrupt)) as caught:
            group.swap(gather(), "1")
        if fault is MemoryError:
            assert isinstance(caught.value.__cause__, MemoryError)
            assert {(each.weights, each.is_paused) for each in caught.value.fleet} == {
                ("partial", True)
            }
        repair(fleet, group)


def test_an_engine_refuses_to_leave(fleet):
    with pytest.raises(t.CallError, match=r"left the weight group.*memory"), fleet.group():
        fleet.members[0].before[LEAVE] = [refuse]
    with pytest.raises(ZeroDivisionError), fleet.group():
        fleet.members[0].before[LEAVE] = [refuse]
        raise ZeroDivisionError


@pytest.mark.parametrize("link", ["http"])
def test_each_worker_follows_the_ranks_of_those_before_it(fleet):
    for each in fleet.frontends:
        each.script[JOIN] = 400, {"success": False, "message": "no"}
    sizes = dict(zip([each.url for each in fleet.frontends], (8, 2, 4), strict=True))
    failure(fleet.group(ranks=sizes).__enter__)
    bodies = [eventually(lambda each=each: dict(each.posts).get(JOIN)) for each in fleet.frontends]
    assert [(each["rank_offset"], each["world_size"]) for each in bodies] == [
        (1, 15),
        (9, 15),
        (11, 15),
    ]


def test_engines_that_say_yes_and_never_join(monkeypatch):
    monkeypatch.setattr("ts_wire.client.weight_group.membership._LAG_SECONDS", 0.1)
    with t.Client.gateway(engines=2) as client, simulate(client.addresses, ranks=2) as ranks:
        client.wait_ready(PATIENCE)
        error = failure(t.WeightGroup(client, HOST, backend="gloo").__enter__)
        assert "took no part" in str(error)
        joins = [each for _, each in ranks.received if hasattr(each, "rank_offset")]
        assert [(each.rank_offset, each.world_size) for each in joins] == [(1, 3), (1, 3)]


def test_async_rollouts_go_on_through_a_swap_and_a_cancelled_one(link):
    is_loading, may_go_on = threading.Event(), threading.Event()

    async def main():
        with Fleet(link, t.AsyncClient) as fleet:
            async with fleet.group() as group:
                fleet.members[0].before[LOAD] = [lambda: is_loading.set() or may_go_on.wait()]
                swap = asyncio.create_task(group.swap(model(1), "1"))
                assert await asyncio.to_thread(is_loading.wait, PATIENCE)
                with pytest.raises(t.MisuseError, match="under way"):
                    await group.swap(model(5), "5")
                swap.cancel()
                await asyncio.wait([swap])
                may_go_on.set()
                assert swap.cancelled() and await group.swap(model(2), "2")
                assert fleet.hold(model(2))
                if link != "http":
                    async with fleet.client.submit(job()) as stream:
                        row = await anext(stream)
                        await group.swap(model(3), "3", pause="keep")
                        while row.weight_version == "2":
                            assert set(row.output_ids) == {2}
                            row = await anext(stream)
                        assert (row.weight_version, set(row.output_ids)) == ("3", {3})

    asyncio.run(main())


@pytest.mark.parametrize("link", ["http"])
def test_bad_arguments_are_refused_before_anything_is_paused(fleet):
    with fleet.group() as group:
        for weights, reason in [
            (torch.nn.Linear(1, 1), "state_dict"),
            (torch.nn.Linear(1, 1).parameters(), "a name and a tensor"),
            (iter([]), "no weights"),
            (model(1) | {"last": [1.0]}, "'last' is list"),
            ({"a": torch.empty(1, device="meta")}, "meta"),
        ]:
            with pytest.raises(t.MisuseError, match=reason):
                group.swap(weights, "1")
        with pytest.raises(t.MisuseError, match="label"):
            group.swap(model(1), 1)
    urls = [each.url for each in fleet.frontends]
    for options, reason in [
        ({"ranks": None}, "give ranks="),
        ({"ranks": dict.fromkeys(urls[:2], 1)}, urls[2]),
        ({"ranks": 0}, "ranks"),
        ({"backend": "mpi"}, "backend"),
    ]:
        with pytest.raises(t.MisuseError, match=reason), fleet.group(**options):
            pass
    with socket.create_server((HOST, 0)) as taken, pytest.raises(t.AddressError, match="in use"):
        fleet.group(port=taken.getsockname()[1]).__enter__()
    with pytest.raises(t.MisuseError, match="goes with AsyncClient"):
        t.AsyncWeightGroup(fleet.client, HOST)
    assert "pause_generation" not in fleet.frontends[0].routes


def test_the_stock_engine_joins_and_loads_with_its_own_code():
    port, script = engines.free_port(), ROOT / "tests/peers/stock_with_gloo.py"
    with (
        engines.tokenspeed("serve", "--rl-control-port", port, script=script) as engine,
        t.Client.http(f"http://127.0.0.1:{port}") as client,
    ):
        engine.expect("READY")
        client.wait_ready(PATIENCE)
        # The first group is never destroyed, as when a trainer crashes.
        crashed = t.WeightGroup(client, HOST, ranks=1, **OPTIONS).__enter__()
        crashed._membership._channel.close()
        with t.WeightGroup(client, HOST, ranks=1, **OPTIONS) as group:
            assert group.swap(model(2), "2").unverified == ""
        sums = {"a": 40, "b": 90, "large": 1000, "c": 2, "d": 0}
        assert [engine.expect("LOADED") for _ in sums] == [f"0 {n} {sums[n]}" for n in sums]
        assert client.call("get_weight_version").wait().message == "2"


@pytest.mark.parametrize("link", ["http"])
def test_the_lines_of_the_docs(fleet):
    page, layer = {}, torch.nn.Linear(2, 2)
    exec(blocks(ROOT / "docs/training.md", "python")[0], page)
    urls = [each.url for each in fleet.frontends]
    page["train"](layer, torch.nn.Linear.reset_parameters, urls, HOST)
    assert fleet.hold(layer.state_dict()) and fleet.frontends[0].version == "2"
