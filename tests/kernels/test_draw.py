"""The draw against exact distributions and Transformers' warpers, on one rank and on several."""

import os
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megatron_ext.kernels import ops
from megatron_ext.kernels.cpu.backend import CpuBackend
from megatron_ext.kernels.heads.draw import draw, draw_keys
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.kernels.plain.drawing import BLOCK
from tests.cuda.kernels.helpers import on_gpu

VOCABULARY = 600  # two blocks and part of a third
CUTS = [(None, 1.0), (40, 1.0), (None, 0.8), (40, 0.8)]
SETTINGS = [(0.0, None, 1.0), *((0.8, *cut) for cut in CUTS), (1.0, 500, 0.99)]
RARE = 1e-4  # a right draw fails one chi-square test this often; the keys are fixed, so no test flickers


def keys_of(seed=0, keys=0, answers=0, positions=0):
    return torch.from_numpy(draw_keys(seed, *np.broadcast_arrays(keys, answers, positions)))


def random_logits(rows, dtype=torch.float32, spread=2.0, step=None):
    """Return rows of logits. With a `step`, they are its multiples, and so have many ties."""
    logits = spread * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return (logits if step is None else (logits / step).round() * step).to(dtype)


def drawn(logits, row_keys, *settings, ids=None, group=None, tile=1000):
    """Draw with a head that gives exactly these logits. The keys take the rows of logits in turn."""
    ids = range(logits.shape[1]) if ids is None else ids
    head = FusedHead(logits.t()[ids.start : ids.stop].contiguous(), None, ids.start, group, rows=tile)
    hidden = torch.eye(len(logits)).to(logits).repeat(len(row_keys) // len(logits), 1)
    return draw(head, hidden, row_keys, logits.shape[1], *settings)


def warped(logits, temperature, top_k, top_p):
    """Return Transformers' probabilities. Its sort leaves open which tied tokens stay, so the lowest ids get theirs."""
    scores = logits.double() / temperature
    order = scores.argsort(dim=1, descending=True, stable=True)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores.scatter(1, order, scores.sort(descending=True).values).softmax(1)


def chance(counts, expected, constraints=1):
    """Return the p-value of a chi-square test, with the cells that expect few draws pooled."""
    assert not counts[expected == 0].any()
    few = expected < 10
    counts, expected = (torch.cat([x[~few], x[few].sum()[None]]) for x in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    return torch.special.gammaincc(terms.new_tensor((len(terms) - constraints) / 2), terms.sum() / 2).item()


@pytest.mark.parametrize(("top_k", "top_p"), CUTS)
def test_draws_follow_the_distribution_over_keys_answers_and_positions(top_k, top_p):
    logits = random_logits(1, torch.bfloat16, step=0.25)
    expected = 10_000 * warped(logits, 1.3, top_k, top_p)[0]
    for part in ("keys", "answers", "positions"):
        ids, log_probs = drawn(logits, keys_of(**{part: np.arange(10_000)}), 1.3, top_k, top_p)
        assert chance(ids.bincount(minlength=VOCABULARY), expected) > RARE, part
        torch.testing.assert_close(log_probs, (logits[0].double() / 1.3).log_softmax(0)[ids].float())


def test_neighbouring_draws_are_independent():
    logits = torch.full((1, VOCABULARY), -100.0)
    possible = torch.tensor([3, 4, 3 + BLOCK, 5 + BLOCK, 4 + 2 * BLOCK])  # some share a block or a column
    logits[0, possible] = torch.tensor([0.0, 0.5, 1.0, -0.5, 0.2])
    probabilities = logits[0, possible].double().softmax(0)
    numbers = np.arange(4000)

    def outcomes(**parts):
        return torch.searchsorted(possible, drawn(logits, keys_of(**parts), 1.0, None, 1.0)[0])

    first = outcomes(keys=2 * numbers)
    for parts in (
        {"keys": 2 * numbers + 1},
        {"keys": 2 * numbers, "answers": 1},
        {"keys": 2 * numbers, "positions": 1},
        {"keys": 2 * numbers, "seed": 1},
        {"keys": 1, "positions": 2 * numbers},
    ):
        counts = (5 * first + outcomes(**parts)).bincount(minlength=25)
        assert chance(counts, len(numbers) * probabilities.outer(probabilities).flatten()) > RARE, parts


def test_every_seed_and_place_has_a_key_of_its_own():
    places = np.indices((12, 12, 12)).reshape(3, -1)
    seeds = [0, 1, -1, 2**63, -(2**63), 2**64 - 1, 2**64, 2**64 + 1, 10**40]
    found = np.concatenate([draw_keys(seed, *places) for seed in seeds])
    assert found.dtype == np.int64 and len(np.unique(found)) == len(seeds) * 12**3


def kept_tokens(monkeypatch, logits, *settings):
    """Return which tokens can be drawn, by giving each in turn noise that outweighs every logit."""

    def favouring(tokens, count):
        places = torch.stack([tokens % BLOCK, BLOCK + tokens // BLOCK], 1)
        return torch.zeros(len(tokens), count, dtype=torch.float64).scatter_(1, places, 1e6)

    monkeypatch.setattr(ops.backend, "gumbel", favouring)
    tokens = torch.arange(VOCABULARY).repeat_interleave(len(logits))
    return (drawn(logits, tokens, *settings)[0] == tokens).view(VOCABULARY, -1).t()


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(CpuBackend, torch.float32), (CpuBackend, torch.bfloat16), (PlainBackend, torch.float16)],
)
def test_the_kept_tokens_are_those_of_transformers(monkeypatch, backend, dtype):
    monkeypatch.setattr(ops, "backend", backend())
    logits = random_logits(3, dtype)
    logits[1] = logits[1].round()  # ties in every block, with zeros of both signs
    logits[2] = logits[2] / 50 - 20  # nearly flat, and all negative
    for settings in product([0.7], [None, 1, 33, 599, 700], [1e-9, 0.37, 0.999, 1.0]):
        assert torch.equal(kept_tokens(monkeypatch, logits, *settings), warped(logits, *settings) > 0), (
            settings
        )


def test_a_top_p_that_is_met_exactly_keeps_no_more(monkeypatch):
    kept = kept_tokens(monkeypatch, torch.zeros(1, VOCABULARY), 1.0, None, 0.5)
    assert kept[0].nonzero()[:, 0].tolist() == list(range(300))


def test_greedy_takes_the_lowest_id_of_the_likeliest():
    logits = random_logits(50, step=4.0)
    ids, log_probs = drawn(logits, keys_of(keys=np.arange(50)), 0.0, None, 1.0, tile=7)
    assert ids.tolist() == [row.index(max(row)) for row in logits.tolist()]
    torch.testing.assert_close(log_probs, logits.log_softmax(1).amax(1))


@pytest.mark.parametrize(("top_k", "top_p"), CUTS)
def test_extreme_temperatures_stay_finite(top_k, top_p):
    logits = random_logits(20, spread=1e4)
    row_keys = keys_of(keys=np.arange(20))
    for temperature in (1e-6, 1e-37, 5e-324):
        ids, log_probs = drawn(logits, row_keys, temperature, top_k, top_p)
        assert torch.equal(ids, logits.argmax(1)) and not log_probs.any()
    ids, log_probs = drawn(logits, row_keys, np.inf, top_k, top_p)
    torch.testing.assert_close(log_probs, torch.full((20,), -np.log(VOCABULARY)))


def faulty_head(device, ids=range(VOCABULARY), group=None):
    """Return a head and five rows. The first is sound, and the others' logits hold an inf, a -inf or NaNs."""
    weight = random_logits(3).t().contiguous()
    weight[:, 1:] = 0
    weight[BLOCK + 1, 1] = 1e30
    hidden = torch.tensor([[1, 0, 0], [1, 1e30, 0], [1, -1e30, 0], [1, 0, torch.inf], [torch.nan, 0, 0]])
    head = FusedHead(weight[ids.start : ids.stop].to(device), None, ids.start, group, rows=8)
    return head, hidden.to(device)


def check_faulty_rows(head, hidden):
    for settings in SETTINGS:
        ids, log_probs = draw(
            head, hidden, keys_of(keys=np.arange(5)).to(hidden.device), VOCABULARY, *settings
        )
        assert log_probs.isnan().tolist() == [False, True, True, True, True], settings
        assert all(0 <= token < VOCABULARY for token in ids.tolist()), settings


@pytest.mark.parametrize("backend", [CpuBackend, PlainBackend])
def test_a_row_that_is_not_finite_gives_nan_and_a_valid_id(monkeypatch, backend):
    monkeypatch.setattr(ops, "backend", backend())
    check_faulty_rows(*faulty_head("cpu"))


def test_a_token_does_not_depend_on_the_other_rows():
    logits = random_logits(30, step=0.5)
    row_keys = keys_of(keys=np.arange(30))
    for settings in SETTINGS:
        whole = drawn(logits, row_keys, *settings)
        backwards = drawn(logits.flip(0), row_keys.flip(0), *settings, tile=4)
        assert all(torch.equal(a, b.flip(0)) for a, b in zip(whole, backwards, strict=True))
        assert all(len(each) == 0 for each in drawn(logits, row_keys[:0], *settings))


def tables():
    return [random_logits(40), random_logits(40, torch.bfloat16, step=1.0)]


def draws_of_tables(device="cpu", copies=5, **share):
    row_keys = keys_of(keys=np.arange(40 * copies)).to(device)
    inputs = product(tables(), SETTINGS)
    return [drawn(logits.to(device), row_keys, *settings, **share) for logits, settings in inputs]


def check_same_draws(found, expected):
    for (ids, log_probs), (expected_ids, expected_log_probs) in zip(found, expected, strict=True):
        assert torch.equal(ids.cpu(), expected_ids)
        torch.testing.assert_close(log_probs.cpu(), expected_log_probs)


# Each rank's ids. CP puts ranks out of the ids' order, and a small vocabulary can leave a rank one id or none.
SPLITS = [
    [range(256), range(256, 600)],
    [range(300), range(300, 600)],
    [range(200), range(400, 600), range(200, 400)],
    [range(599), range(599, 600), range(0)],
]


def draw_on_a_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, 3), rank=rank, world_size=3)
    ops.select(torch.device("cpu"))
    torch.set_num_threads(1)
    groups = {2: dist.new_group([0, 1]), 3: dist.group.WORLD}
    expected = draws_of_tables()
    for split in (split for split in SPLITS if rank < len(split)):
        share = {"ids": split[rank], "group": groups[len(split)]}
        check_same_draws(draws_of_tables(**share, tile=150), expected)
        check_faulty_rows(*faulty_head("cpu", **share))
    dist.destroy_process_group()


@pytest.mark.usefixtures("fork_server")
def test_two_and_three_ranks_draw_the_tokens_of_one(tmp_path):
    store = str(tmp_path / "store")
    torch.multiprocessing.start_processes(draw_on_a_rank, (store,), nprocs=3, start_method="forkserver")


def draw_on_a_gpu(device):
    expected = draws_of_tables(copies=1)
    for only_torch in (False, True):
        assert ("Triton" in ops.select(device, only_torch=only_torch).description) != only_torch
        check_same_draws(draws_of_tables(device, copies=1), expected)
        check_faulty_rows(*faulty_head(device))
        head, hidden = faulty_head(device)
        row_keys = keys_of(keys=np.arange(5)).to(device)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # refuses a wait and a copy from the host
            for settings in SETTINGS:
                draw(head, hidden, row_keys, VOCABULARY, *settings)


@pytest.mark.usefixtures("fork_server")
def test_a_gpu_draws_the_same_tokens_and_can_capture_the_draw():
    on_gpu(draw_on_a_gpu)
