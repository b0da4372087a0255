"""AT, UAT, MAT and LDAT against plain versions, one domain at a time."""
import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_weights, batch, on, plain_learner, quiet
from fastai.vision.all import Learner, Normalize, load_learner
from torch import nn

from dfp_nb.callbacks import ATCallback, LDATCallback, MATCallback, UATCallback
from dfp_nb.core import UserError
from dfp_nb.data import domain_dls
from dfp_nb.models import devices
from dfp_nb.models.tuned import TunedLearner

KINDS = [ATCallback, UATCallback, MATCallback, LDATCallback]
MEAN, STD = torch.tensor([0.4, 0.6]).view(2, 1, 1), torch.tensor([0.2, 0.5]).view(2, 1, 1)


def network(channels=2):
    return nn.Sequential(nn.Conv2d(channels, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 4))


def uneven():
    "Two channels, not square, normalised, with domains of 4, 0 and 2 images."
    pixels, y, _ = batch(shape=(2, 14, 20))
    return (pixels - MEAN) / STD, y, torch.tensor([0, 2, 0, 0, 2, 0])


def make(kind, **options):
    return kind(mean=MEAN.flatten().tolist(), std=STD.flatten().tolist(), n_domains=3, **options)


def perturbed(x, delta):
    return ((x * STD + MEAN + delta).clamp(0, 1) - MEAN) / STD


def into_ball(delta, eps):
    return delta * min(1, eps / delta.norm())


def plain_delta(kind, state, loss_at, eps, step):
    "One inner step for one domain, or for one image, by autograd."
    if kind in (ATCallback, UATCallback):
        delta = state.get('delta', torch.zeros(2, 14, 20)).requires_grad_()
        [slope] = torch.autograd.grad(loss_at(delta), delta)
        return into_ball(delta + step * slope / slope.norm(), eps)
    if kind is MATCallback:
        parts, weights = state['parts'].requires_grad_(), state['weights'].requires_grad_()
        slope, pull = torch.autograd.grad(loss_at(torch.tensordot(weights, parts, 1)), [parts, weights])
        weights = weights + 0.01 * (pull - pull.mean())  # the projection, while no weight reaches zero
        return sum(weight * into_ball(part, eps)
                   for weight, part in zip(weights, parts + step * slope / slope.norm(), strict=True))
    left, right = state['left'].requires_grad_(), state['right'].requires_grad_()
    to_left, to_right = torch.autograd.grad(loss_at(left @ right), [left, right])
    return into_ball((left + step / 2 * to_left / (to_left @ right).norm())
                     @ (right + step / 2 * to_right / (left @ to_right).norm()), eps)


@pytest.mark.parametrize('learner', [Learner, TunedLearner])
@pytest.mark.parametrize('kind', KINDS)
def test_one_step_is_the_plain_step(monkeypatch, kind, learner):
    monkeypatch.setattr(devices, 'CHUNK_PIXELS', 2 * 14 * 20)
    model, (x, y, domain), callback = network(), uneven(), make(kind, eps=0.8, step_size=0.5)
    learn = plain_learner(model, (x, y, domain), callback, kind=learner)
    learn.precision = 'float32'
    learn.fit(1, 0)
    plain, before, absent = deepcopy(model), deepcopy(callback.memory), getattr(callback, 'delta', None)
    learn.fit(1, 0.5)

    deltas = torch.zeros_like(x)
    for number, rows in enumerate([[row] for row in range(6)] if kind is ATCallback else [[0, 2, 3, 5], [], [1, 4]]):
        if rows:
            deltas[rows] = plain_delta(
                kind, {name: value[number] for name, value in before.items()},
                lambda delta, rows=rows: F.cross_entropy(plain(perturbed(x[rows], delta)), y[rows]), 0.8, 0.5).detach()
    F.cross_entropy(plain(perturbed(x, deltas)), y).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    assert_same_weights(model, plain)
    if kind is not ATCallback:
        torch.testing.assert_close(callback.delta, torch.stack([deltas[0], absent[1], deltas[1]]))


@pytest.mark.parametrize('norm, eps', [(2, 0.5), (math.inf, 0.03)])
@pytest.mark.parametrize('kind, options', [*((kind, {}) for kind in KINDS), (MATCallback, {'redraw': True})])
def test_the_inner_steps_raise_the_loss_inside_the_bound(kind, options, norm, eps):
    model, (x, y, domain), seen = network(), uneven(), []
    callback = make(kind, eps=eps, norm=norm, inner_steps=2, **options)
    spy = on('after_loss', lambda learn: seen.append((learn.xb[0], learn.loss.item())), order=50)
    plain_learner(model, (x, y, domain), callback, spy).fit(8, 0)
    for inputs, _ in seen:
        assert torch.linalg.vector_norm((inputs - x) * STD, norm, (1, 2, 3)).max() <= eps * 1.001
        assert (inputs * STD + MEAN).min() >= -1e-6 and (inputs * STD + MEAN).max() <= 1 + 1e-6
    assert seen[-1][1] > F.cross_entropy(model(x), y).item()
    starts_afresh = kind is ATCallback or options
    assert starts_afresh or seen[-1][1] > seen[0][1]


@pytest.mark.parametrize('norm', [2, math.inf])
def test_ldat_keeps_its_rank_and_mat_its_simplex(norm):
    ldat, mat = make(LDATCallback, rank=3, norm=norm), make(MATCallback, k=4, weight_step=500, norm=norm)
    for callback in ldat, mat:
        plain_learner(network(), uneven(), callback).fit(5)
        assert callback.delta.shape == (3, 2, 14, 20)
    assert torch.linalg.matrix_rank(ldat.delta, rtol=1e-5).unique().tolist() == [3]
    weights = mat.memory['weights']
    torch.testing.assert_close(weights.sum(1), torch.ones(3))
    assert weights.min() >= 0 and weights[0].std() > 0.01


@pytest.mark.parametrize('kind', KINDS)
def test_no_bound_is_erm(kind):
    model, tensors = network(), uneven()
    other = deepcopy(model)
    plain_learner(model, tensors, make(kind, eps=0)).fit(2)
    plain_learner(other, tensors[:2]).fit(2)
    assert_same_weights(model, other, 0)


def test_a_faint_perturbation_survives_bfloat16():
    model, (x, y, domain), stems = network(3), batch(), {}
    x = (x * 255).round().bfloat16().float() / 256  # on bfloat16's grid, where rounding would erase all of it
    for precision, eps in ('float32', 0), ('float32', 0.005), ('bfloat16', 0), ('bfloat16', 0.005):
        with model[1].register_forward_pre_hook(lambda _, z, key=(precision, eps): stems.update({key: z[0].float()})):
            plain_learner(model, (x, y, domain), ATCallback(eps), kind=TunedLearner, precision=precision).fit(1, 0)
    exact, rounded = (stems[precision, 0.005] - stems[precision, 0] for precision in ('float32', 'bfloat16'))
    assert 0.9 < (exact * rounded).sum() / exact.square().sum() < 1.1


def test_the_normalisation_comes_from_the_loaders_or_is_asked_for(folder):
    with pytest.raises(UserError, match='mean and std'):
        plain_learner(network(), uneven(), UATCallback()).fit(1)
    dls = domain_dls(folder, 'stamp', size=16, bs=4, batch_tfms=[Normalize.from_stats([0.5] * 3, [0.1] * 3)])
    learn = quiet(Learner(dls, network(3), cbs=MATCallback(eps=0.5, k=100)))
    learn.fit(1)
    assert learn.mat.spread.flatten().tolist() == pytest.approx([0.1] * 3)
    assert [axis.get_title() for axis in learn.mat.show().axes] == dls.domains
    learn.export('learner.pkl')
    with pytest.warns(UserWarning, match='pickle'):
        assert not isinstance(load_learner('learner.pkl').mat, MATCallback)
    assert (learn.path / 'learner.pkl').stat().st_size < learn.mat.memory['parts'].nbytes / 4
