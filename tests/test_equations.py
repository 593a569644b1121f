"""Eq. 2 to 9 against the transcription in reference.py, and the concept files as files to copy."""

import copy
import math
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from pmps.engine.objective import prototype_health
from pmps.model import Assignment
from pmps.prototypes import PrototypeHead, cross_prediction_loss, matching
from pmps.psa import annealed_alpha, positional_bias
from pmps.sinkhorn import sinkhorn

import reference
from helpers import ROOT, close, gradients


def ragged(seed, dtype=torch.float64):
    """A random group. Real tokens sit anywhere in their row, and some chains have none or one."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    b, n_l, n_c, k = rng.randint(1, 6), rng.randint(1, 6), rng.randint(2, 11), rng.randint(2, 24)
    mask = torch.rand(b, n_c) < torch.rand(b, 1)
    mask[0, :2] = True
    states = [torch.randn(b, n, 10, dtype=dtype, requires_grad=True) for n in (n_l, n_c)]
    return PrototypeHead(10, k, dim=7).to(dtype), *states, mask


def process(head, latents, cot, mask, alpha=2.0, epsilon=0.05, **temperatures):
    latent_scores, cot_scores = head(latents, cot, mask)
    codes = sinkhorn(latent_scores, epsilon=epsilon), sinkhorn(cot_scores, mask, epsilon)
    bias = positional_bias(mask, latents.shape[1], alpha)
    return cross_prediction_loss(latent_scores, cot_scores, *codes, mask, bias, **temperatures)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(25))
def test_losses_and_gradients_match_the_transcription(seed, dtype):
    head, latents, cot, mask = ragged(seed, dtype)
    exact = copy.deepcopy(head).double()
    alpha = random.Random(seed).uniform(0, 6)
    actual = process(head, latents, cot, mask, alpha)
    chains = [row[real].double() for row, real in zip(cot, mask, strict=True)]
    pairs = reference.process_losses(exact, list(latents.double()), chains, alpha)
    # BatchNorm over two tokens divides by their difference, which magnifies float32's rounding.
    two_tokens = 2 in (mask.sum(), latents[..., 0].numel())
    tolerance = 2e-4 if two_tokens and dtype == torch.float32 else 1e-5
    for ours, theirs in zip(actual, zip(*pairs, strict=True), strict=True):
        theirs = sum(theirs) / len(theirs)
        close(ours, theirs)
        options = {"retain_graph": True, "materialize_grads": True}  # each direction reaches one side only
        found = torch.autograd.grad(ours, [latents, cot, *head.parameters()], **options)
        close(found, torch.autograd.grad(theirs, [latents, cot, *exact.parameters()], **options), tolerance)


@pytest.mark.parametrize("seed", range(10))
def test_each_intermediate_matches_the_transcription(seed):
    head, latents, cot, mask = ragged(seed)
    z_l, z_c = head.project(latents, cot, mask)
    close(z_l.flatten(0, 1), reference.project(head, latents.flatten(0, 1)))
    close(z_c[mask], reference.project(head, cot[mask]))
    s_l, s_c = head(latents, cot, mask)
    q_l, q_c = sinkhorn(s_l), sinkhorn(s_c, mask)
    close(q_l.flatten(0, 1), reference.codes(s_l.flatten(0, 1)))
    close(q_c[mask], reference.codes(s_c[mask]))
    a_c2l, a_l2c = matching(q_l, q_c, mask, positional_bias(mask, latents.shape[1], 3.0))
    for b, real in enumerate(mask):
        close((a_c2l[b][real], a_l2c[b][:, real]), reference.match(q_l[b], q_c[b][real], 3.0))
    assert not (q_c[~mask].any() or a_c2l[~mask].any() or a_l2c.mT[~mask].any())
    assert not (q_l.requires_grad or a_c2l.requires_grad)


def test_alpha_follows_equation_9():
    assert [annealed_alpha(t, 100, 2.0) for t in (0, 50, 100)] == pytest.approx([2, 1, 0])
    assert annealed_alpha(17, 90, 6.0) == pytest.approx(reference.alpha(17, 90, 6.0))


def test_bias_uses_each_examples_own_length():
    mask = torch.tensor([[0, 1, 0, 1, 1], [0, 0, 0, 1, 0]], dtype=torch.bool)
    bias = positional_bias(mask, 2, 4.0)
    assert bias[0][mask[0]].tolist() == [[0, -4], [-1, -1], [-4, 0]]
    assert bias[1][mask[1]].tolist() == [[0, -4]]


def test_sinkhorn_converges_to_equal_shares():
    torch.manual_seed(0)
    codes = sinkhorn(torch.rand(60, 5) + torch.tensor([1, 0, 0, 0, 0]), iterations=300)
    close(codes.sum(1), torch.ones(60))
    close(codes.sum(0), torch.full((5,), 12.0), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("scale", "epsilon"), [(1, 0.05), (100, 0.05), (100, 0.001)])
def test_sinkhorn_does_not_overflow(dtype, scale, epsilon):
    torch.manual_seed(0)
    mask = torch.rand(9, 4) < 0.7
    codes = sinkhorn(torch.randn(9, 4, 24).sign().to(dtype) * scale, mask, epsilon)
    assert codes.dtype == torch.float32
    close(codes.sum(-1), mask.float())


def test_sinkhorn_refuses_what_it_would_get_wrong():
    with pytest.raises(ValueError, match="does not fit"):
        sinkhorn(torch.zeros(2, 3, 4), torch.ones(3, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match="epsilon > 0"):
        sinkhorn(torch.zeros(2, 4), epsilon=0)


def test_a_tiny_temperature_still_matches():
    head, latents, cot, mask = ragged(3, torch.float32)
    chains = [row[real].double() for row, real in zip(cot, mask, strict=True)]
    pairs = reference.process_losses(copy.deepcopy(head).double(), list(latents.double()), chains, 2.0, tau=0.004)
    close(
        list(process(head, latents, cot, mask, temperature=0.004)),
        [sum(x) / len(x) for x in zip(*pairs, strict=True)],
        1e-4,
    )


@pytest.mark.parametrize("fill", [0.0, 1e4, math.nan])
def test_padding_changes_nothing(fill):
    head, latents, cot, mask = ragged(0)
    results = []
    for states, real in (cot, mask), (F.pad(cot, (0, 0, 3, 5), value=fill), F.pad(mask, (3, 5))):
        loss = sum(process(head, latents, states, real))
        loss.backward()
        results.append((loss, gradients(head)))
    close(*results, 1e-10)


@pytest.mark.parametrize("width", [0, 4])
def test_no_chain_at_all_gives_zero(width):
    head, latents = PrototypeHead(10, 24), torch.randn(1, 1, 10, requires_grad=True)
    c2l, l2c = process(head, latents, torch.randn(1, width, 10), torch.zeros(1, width, dtype=torch.bool))
    (c2l + l2c).backward()
    assert c2l == l2c == 0
    assert not latents.grad.any() and not any(gradient.any() for gradient in gradients(head).values())


def test_mixed_precision_does_not_reach_the_loss():
    arguments = ragged(1, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = process(*arguments)
    close(mixed, process(*arguments), 0)


def test_each_direction_trains_the_other_side():
    torch.manual_seed(0)
    latent, cot = torch.rand(2, 3, 6, requires_grad=True), torch.rand(2, 5, 6, requires_grad=True)
    losses = cross_prediction_loss(latent, cot, sinkhorn(latent), sinkhorn(cot), torch.ones(2, 5, dtype=torch.bool))
    reached = [[g is not None for g in torch.autograd.grad(loss, [latent, cot], allow_unused=True)] for loss in losses]
    assert reached == [[True, False], [False, True]]


def test_collapse_shows_in_the_health_figures():
    mask = torch.ones(4, 3, dtype=torch.bool)
    same, spread = torch.eye(6)[0].expand(4, 3, 6), torch.eye(6).repeat(2, 1).view(4, 3, 6)
    collapsed, healthy = (prototype_health(Assignment(s, s, sinkhorn(s), sinkhorn(s)), mask) for s in (same, spread))
    assert (collapsed["prototype_usage"], collapsed["code_entropy"]) == pytest.approx((1 / 6, math.log(6)))
    assert (healthy["prototype_usage"], healthy["code_entropy"]) == pytest.approx((1, 0), abs=1e-5)


def test_latents_that_ignore_the_question_have_a_plateau_of_their_own():
    """See docs/analysis.md. Each latent always takes the same four prototypes, and so does a sixth of the CoT."""
    blocks = torch.eye(6, dtype=torch.float64).repeat_interleave(4, dim=1) * 2 - 1  # (Nl, K)
    parts = torch.stack([torch.randperm(12) % 6 for _ in range(5)])  # (B, Nc): which latent each token resembles
    latent, cot = blocks.repeat(5, 1, 1).requires_grad_(), blocks[parts].requires_grad_()
    mask = torch.ones(5, 12, dtype=torch.bool)
    codes = sinkhorn(latent), sinkhorn(cot, mask)
    losses = cross_prediction_loss(latent, cot, *codes, mask)

    plateau = math.log(4) + math.log(1 + 5 * math.exp(-1 / (4 * 0.3)))
    assert [loss.item() for loss in losses] == pytest.approx([plateau] * 2) and round(plateau, 2) == 2.54
    health = prototype_health(Assignment(latent, cot, *codes), mask)
    assert (health["prototype_usage"], health["code_entropy"]) == pytest.approx((1, math.log(4)))
    assert all(gradient.abs().max() < 1e-6 for gradient in torch.autograd.grad(sum(losses), [latent, cot]))


@pytest.mark.parametrize(
    ("size", "parameters"), [(768, 124e6), (896, 494e6), (2048, 1.2e9), (3072, 3.2e9), (2560, 4e9)]
)
def test_the_head_is_as_small_as_the_paper_says(size, parameters):
    assert sum(p.numel() for p in PrototypeHead(size, 32).parameters()) < min(2e6, parameters / 100)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("sinkhorn", "sinkhorn(torch.rand(5, 3))"),
        ("psa", "positional_bias(torch.ones(2, 5, dtype=torch.bool), 3, 1.0)"),
        ("prototypes", "PrototypeHead(4, 3)(torch.rand(2, 1, 4), torch.rand(2, 5, 4), torch.ones(2, 5) > 0)[1]"),
    ],
)
def test_a_concept_file_works_alone(name, call, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    code = f"from {name} import *; print({call}.shape[-1])"
    assert subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path).strip() == b"3"


def test_the_integer_masks_of_tokenizers_work_too():
    head, latents, cot, mask = ragged(4)
    close(process(head, latents, cot, mask.long()), process(head, latents, cot, mask), 0)


def test_alpha_stays_at_zero_past_the_last_step():
    assert [annealed_alpha(t, 100, 2.0) for t in (101, 150, 200)] == [0, 0, 0]


def test_one_sides_vectors_do_not_depend_on_the_other_side():
    head, latents, cot, mask = ragged(0)
    close(head.project(latents, cot + 5, mask)[0], head.project(latents, cot, mask)[0], 0)
