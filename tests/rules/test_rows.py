from ts_wire import SamplingParams
from ts_wire.rules import rows
from ts_wire.rules.states import RELEASE, REVISION_1


def test_a_stop_token_counts_from_the_position_of_min_new_tokens():
    params = SamplingParams(min_new_tokens=3, stop_token_ids=[9])
    for revision, expected in (REVISION_1, [False, True, True]), (RELEASE, [True] * 3):
        assert [rows.is_stop_token(revision, params, 9, at) for at in (2, 3, 4)] == expected
