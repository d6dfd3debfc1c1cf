"""The short form of `python -m tests.peers.outages`: TokenSpeed, with no restart and no timing."""

from tests.peers.outages import scenes
from tests.peers.outages.servers import TokenSpeed


def test_stock_tokenspeed_with_two_ranks(tmp_path):
    with TokenSpeed() as server:
        server.wait_until_serving()
        # On a busy machine a healthy engine may be silent for seconds.
        scenes.healthy_load(scenes.Stage(server, 30, tmp_path), 3)
        stage = scenes.Stage(server, 2, tmp_path)
        scenes.frozen_after_attaching(stage)
        scenes.frozen_before_attaching(stage)
        scenes.left_paused(stage)
        scenes.killed(stage, waits_for_restart=False)
