"""Every verb gives the same numbers from bfloat16 weights, and on a GPU."""

import pandas as pd
import pytest
import torch

import circuits
from circuits.explain.edge_share import edge_share
from tests.support.small_models import byte_tokenizer, small_model
from tests.support.small_tasks import UNEVEN

EDGE = "L0H1:L2H3:V"


def every_table(model):
    ranked = [circuits.decompose(model, "L2H3"), circuits.rank_paths(model, "L2H3")]
    tables = [result.frame().select_dtypes("number").iloc[:5] for result in ranked]
    channels = circuits.edge_channels(model, EDGE, ablate=0)
    results = [
        circuits.head_roles(model),
        circuits.attribute_logits(model),
        circuits.ablate_heads(model),
        circuits.weight_circuit(model, "L1H0", extended=True),
        channels,
        circuits.attention(model, UNEVEN),
        circuits.attribute_logits(model, UNEVEN),
        circuits.head_writes(model, "L1H0", UNEVEN),
        circuits.edge_channels(model, "MLP0:L1H0:Q", task=UNEVEN),
        circuits.score(model, part="L1N3"),
        circuits.ablate_heads(model, "L1H0", UNEVEN),
        circuits.weight_circuit(model, "L1H0", "QK", query="unembedding"),
    ]
    if model.arch.positions == "learned":
        results.append(circuits.weight_circuit(model, "L1H0", "position"))
    return [
        *tables,
        *(result.frame() for result in results),
        channels.ablations,
        circuits.lens(model, ["resid1", "L1H0", "L1N3"], UNEVEN).summary().drop(columns="rank"),
        circuits.decompose(model, "L1H0", UNEVEN, neurons=3).part_lifts(),
        circuits.decompose(model, "L2H3", UNEVEN, key="place").matrix(),
        circuits.find_erasers(model).frame()[["cosine"]],
        pd.DataFrame(circuits.attention(model).pattern("L2H3")),
        pd.DataFrame([edge_share(model, f"L0H1:L2H3:{kind}").value for kind in "QKV"]),
    ]


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu", "dtype": "bfloat16"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=["bfloat16", "cuda"],
)
def test_the_numbers_are_those_of_float32_on_the_cpu(name, options):
    twin = small_model(name)
    for parameter in twin.parameters():  # so that bfloat16 holds them exactly
        parameter.data = parameter.data.to(torch.bfloat16).float()
    plain, other = (
        circuits.load(twin, tokenizer=byte_tokenizer(), **how)
        for how in ({"device": "cpu"}, options)
    )

    for expected, actual in zip(every_table(plain), every_table(other), strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
