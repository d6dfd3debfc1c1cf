"""Each limit of a request, just inside and just outside, and the sentence that names it."""

import math
import zlib

import pytest

import ts_wire as w
from ts_wire.rules import requests

TINY = 1e-9


def objection(**fields):
    params = requests.normalised(w.SamplingParams(**fields), "r")
    return requests.objection_to(params) or requests.objection_of_sampler(params, 100)


def job(**fields):
    return w.TokenizedGenerateReqInput(**{"sampling_params": w.SamplingParams()} | fields)


@pytest.mark.parametrize(
    ("name", "allowed", "refused", "expected"),
    [
        ("n", [1], [0, 2], "1 (submit one job for each sample)"),
        ("temperature", [0.0, 99.0], [math.inf, math.nan], "finite"),
        ("top_p", [TINY, 1.0], [0.0, 1 + TINY], "above 0 and at most 1"),
        ("top_k", [-1, 1], [0, -2], "positive, or -1 for no limit"),
        ("top_k", [127], [128], "at most 127, or -1 for no limit"),
        ("max_new_tokens", [None, 0], [-1], "0 or more"),
        ("min_new_tokens", [0, 5], [-1, 6], "from 0 to max_new_tokens"),
        ("min_p", [0.0, 1.0], [-TINY, 1 + TINY], "from 0 to 1"),
        ("frequency_penalty", [-2.0, 2.0], [-2 - TINY, 2 + TINY], "from -2 to 2"),
        ("presence_penalty", [-2.0, 2.0], [-2 - TINY, 2 + TINY], "from -2 to 2"),
        ("repetition_penalty", [0.0, 2.0], [-TINY, 2 + TINY], "from 0 to 2"),
        ("stream_interval", [None, 1], [0], "1 or more"),
        ("logprobs", [None, 0], [1], "0 (the sampled token's) or None"),
    ],
)
def test_limits_of_a_sampling_parameter(name, allowed, refused, expected):
    for value in allowed:
        assert objection(**{"max_new_tokens": 5, name: value}) is None
    for value in refused:
        text = f"SamplingParams.{name} must be {expected}, not {value}"
        assert objection(**{"max_new_tokens": 5, name: value}) == text


def test_one_grammar_at_most_and_a_bias_only_for_tokens():
    assert objection(regex="a", logit_bias={"99": 1.0}) is None
    expected = "SamplingParams takes only one of json_schema, regex and ebnf"
    assert objection(regex="a", ebnf="b") == expected
    expected = "SamplingParams.logit_bias: the key '100' is not a token id"
    assert objection(logit_bias={"100": 1.0}) == expected


def test_normalising_keeps_what_is_given_and_fills_in_the_rest():
    given = w.SamplingParams(stop=["ab", "c"], stop_token_ids=[7], top_k=2, seed=5)
    params = requests.normalised(given, "r")
    assert (params.stop_strs, params.stop_str_max_len) == (["ab", "c"], 2)
    assert (params.stop_token_ids, params.top_k, params.seed) == ([7], 2, 5)
    assert (params.is_normalized, given.is_normalized) == (True, False)
    plain = requests.normalised(w.SamplingParams(stop_token_ids=[]), "r")
    assert (plain.stop_strs, plain.stop_str_max_len, plain.stop_token_ids) == ([], 0, None)
    assert plain.seed == zlib.crc32(b"r")


def test_a_prompt_leaves_two_positions_free():
    assert requests.objection_to_length(8, 10) is requests.objection_to_length(99, 0) is None
    text = "a prompt of 9 tokens leaves no room to generate: "
    for limit, most in (10, 8), (1, 0):
        expected = f"{text}max_model_len is {limit}, so a prompt has at most {most}"
        assert requests.objection_to_length(9, limit) == expected


def test_a_prompt_has_token_ids():
    assert requests.objection_to_prompt([0, 9], 10) is None
    for wrong in -1, 10:
        expected = f"input_ids[2] must be a token id from 0 to 9, not {wrong}"
        assert requests.objection_to_prompt([0, 9, wrong], 10) == expected
    expected = "input_ids is empty: a prompt needs at least one token, even beside input_embeds"
    assert requests.objection_to_prompt([]) == expected


def test_unpadded_ids_must_fit_only_with_log_probabilities():
    ids = {"input_ids": [1, 2], "input_ids_unpadded": [1]}
    expected = "with log probabilities, input_ids_unpadded must be as long as input_ids"
    for wish in {"return_logprob": True}, {"sampling_params": w.SamplingParams(logprobs=0)}:
        assert requests.objection_to_unpadded(job(**ids, **wish)) == expected
        assert requests.objection_to_unpadded(job(**ids | {"input_ids": [3]}, **wish)) is None
        assert requests.objection_to_unpadded(job(input_ids=[1], **wish)) is None
    assert requests.objection_to_unpadded(job(**ids)) is None


def test_a_broadcast_describes_each_tensor():
    def objection(dtypes, shapes):
        return requests.objection_to_weights(["a", "b"], dtypes, shapes)

    assert objection(["int8", "bfloat16"], [[], [0, 2]]) is None
    assert objection(["int8"] * 2, [[1], [1, -1]]) == "shapes[1] has a negative dimension"
    assert objection(["int8"], []) == "names, dtype_names and shapes differ in length: 2, 1 and 0"
    text = objection(["int8", "torch.int4"], [[1], [1]])
    assert text.startswith("dtype_names[1]: 'torch.int4' is not the name of a torch dtype")
    assert text.endswith("'int4'")
