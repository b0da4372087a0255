"""DFP against the literal version of Algorithm 1."""
import math
import warnings
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from conftest import assert_same_weights, batch, on, plain_learner
from fastai.vision.all import Callback, GradientAccumulation
from scipy import stats
from torch import nn

from dfp_nb.benchmark.baselines import dfp_step, literal_sigmas
from dfp_nb.callbacks import DFPCallback, RandomNoiseCallback
from dfp_nb.core import UserError
from dfp_nb.models import devices
from dfp_nb.models.tuned import TunedLearner, training_norms


def small_resnet():
    "A residual block, whose one in-place ReLU is called twice."
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
                          torchvision.models.resnet.BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
                          nn.Linear(8, 4))
    for norm in training_norms(model):
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.5, 1.5)
    return model


class Listening(DFPCallback):
    "Keeps the noise that each point was given."

    def setup(self):
        super().setup()
        self.noises, self.first_head = [], deepcopy(self.head)

    def _add(self, sigmas, point, z):
        clean = z.detach().clone()
        noisy = super()._add(sigmas, point, z)
        self.noises.append(noisy.detach() - clean)
        return noisy


@pytest.mark.parametrize('scale', ['batch', 'sample', 'relative'])
@pytest.mark.parametrize('p', [1, 2, math.inf])
@pytest.mark.parametrize('where', ['pre', 'post'])
def test_noise_and_update_are_those_of_algorithm_1(scale, p, where):
    model, (x, y, domain) = small_resnet(), batch()
    literal, eps = deepcopy(model), 50 if p == 1 and scale != 'relative' else 0.3
    dfp = Listening(eps=eps, alpha=0.8, p=p, scale=scale, where=where, detach=False)
    plain_learner(model, (x, y, domain), dfp).fit(1, 0.1)

    sigmas = literal_sigmas(literal, dfp.first_head, x, domain, eps, p, scale, where)
    assert len(sigmas) == len(dfp.noises) == 3
    for noise, sigma in zip(dfp.noises, sigmas, strict=True):
        assert (noise[sigma == 0] == 0).all()
        standard = (noise / sigma)[sigma > 1e-5]
        assert stats.kstest(standard, 'norm').pvalue > 1e-4

    optimiser = torch.optim.SGD([*literal.parameters(), *dfp.first_head.parameters()], 0.1)
    dfp_step(literal, dfp.first_head, optimiser, x, y, domain, alpha=0.8, where=where, noises=dfp.noises)
    assert_same_weights(model, literal)
    assert_same_weights(dfp.head, dfp.first_head)
    assert model[1].num_batches_tracked == 1


def test_the_tuned_path_takes_the_literal_step(monkeypatch):
    monkeypatch.setattr(devices, 'CHUNK_PIXELS', 3 * 32 * 32)
    model, (x, y, domain) = small_resnet(), batch(7)
    literal, dfp, losses = deepcopy(model).eval(), Listening(eps=0.3, detach=False, n_domains=3), []
    learn = plain_learner(model, (x, y, domain), dfp, on('after_batch', lambda learn: losses.append(learn.loss.item())),
                          kind=TunedLearner, precision='float32')
    learn.fit(1, 0.1)
    assert len(dfp.noises) == 9 and len(learn.folding.pairs) == 3

    noises = [torch.cat(dfp.noises[point::3]) for point in range(3)]
    for noise, sigma in zip(noises, literal_sigmas(literal, dfp.first_head, x, domain, 0.3, 2, 'relative', 'pre'),
                            strict=True):
        assert stats.kstest((noise / sigma)[sigma > 1e-5], 'norm').pvalue > 1e-4
    optimiser = torch.optim.SGD([*literal.parameters(), *dfp.first_head.parameters()], 0.1)
    assert dfp_step(literal, dfp.first_head, optimiser, x, y, domain, noises=noises) == pytest.approx(losses[0], 1e-5)
    assert_same_weights(model, literal)


def test_bfloat16_takes_nearly_the_float32_step():
    start, tensors, steps = small_resnet(), batch(), {}
    for precision in 'float32', 'bfloat16':
        model, dfp = deepcopy(start), DFPCallback()
        torch.manual_seed(1)
        with warnings.catch_warnings(action='error', category=UserWarning):
            plain_learner(model, tensors, dfp, kind=TunedLearner, precision=precision).fit(1, 1)
        steps[precision] = torch.cat([(new - old).flatten()
                                      for new, old in zip(model.parameters(), start.parameters(), strict=True)])
        assert dfp.noise_ratio.between(0.004, 0.0065).all()
    assert 0 < (steps['bfloat16'] - steps['float32']).norm() < 0.1 * steps['float32'].norm()


@pytest.mark.parametrize('callback, freeze_bn', [(DFPCallback(scale='batch'), True), (DFPCallback(), False),
                                                 (Callback(after_loss=lambda self: None), True)])
def test_a_batch_stays_whole_where_chunks_would_change_the_step(monkeypatch, callback, freeze_bn):
    monkeypatch.setattr(devices, 'CHUNK_PIXELS', 32 * 32)
    sizes = []
    plain_learner(small_resnet(), batch(), callback, on('after_pred', lambda learn: sizes.append(len(learn.pred))),
                  kind=TunedLearner, freeze_bn=freeze_bn).fit(1)
    assert sizes == [6]


class CpuAutocast(Callback):
    order = 10

    def before_batch(self):
        self.context = torch.autocast('cpu', torch.bfloat16)
        self.context.__enter__()

    def after_loss(self):
        self.context.__exit__(None, None, None)


@pytest.mark.parametrize('tuned', [False, True])
def test_faint_noise_is_not_rounded_away(tuned):
    dfp = Listening(eps=1e-4)
    learn = (plain_learner(small_resnet(), batch(), dfp, kind=TunedLearner, precision='bfloat16') if tuned
             else plain_learner(small_resnet(), batch(), dfp, CpuAutocast()))
    with pytest.warns(UserWarning, match='too faint'):
        learn.fit(1)
    learn.fit(1)
    assert dfp.noises[-1].dtype == torch.float32 and not torch.is_autocast_enabled('cpu')
    assert dfp.noise_ratio.between(0.8e-4, 1.2e-4).all()


MODELS = {
    'torchvision resnet': (lambda: torchvision.models.resnet18(num_classes=4), 17),
    'timm resnet': (lambda: timm.create_model('resnet18', num_classes=4, zero_init_last=False), 17),
    'timm convnext': (lambda: timm.create_model('convnext_atto', num_classes=4), 12),
    'torchvision convnext': (lambda: torchvision.models.ConvNeXt(
        [torchvision.models.convnext.CNBlockConfig(8, None, 2)], num_classes=4), 2),
    'timm vit': (lambda: timm.create_model('vit_tiny_patch16_224', num_classes=4, img_size=32, depth=2), 2),
    'dinov2': (lambda: timm.create_model('vit_small_patch14_dinov2', num_classes=4, img_size=32, depth=2), 2),
    'torchvision vit': (lambda: torchvision.models.VisionTransformer(32, 16, 2, 2, 16, 32, num_classes=4), 2),
    'mlp': (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 64), nn.Tanh(), nn.Linear(64, 4), nn.Sigmoid()), 1),
    'view': (lambda: nn.Sequential(nn.Flatten(2), nn.Linear(1024, 64), nn.ReLU(True), nn.Flatten(),
                                   nn.Linear(192, 4)), 1),
}


@pytest.mark.parametrize('frozen', [False, True])
@pytest.mark.parametrize('name', MODELS)
def test_every_point_of_an_unaltered_model_gets_its_noise(name, frozen):
    make, count = MODELS[name]
    model, dfp = make(), DFPCallback(eps=0.1, sites=None)
    names = list(model.state_dict())
    for parameter in list(model.parameters())[:-2] if frozen else []:
        parameter.requires_grad_(False)
    plain_learner(model, batch(), dfp).fit(1)
    assert len(dfp.noise_ratio) == count and dfp.noise_ratio.between(0.05, 0.15).all()
    assert list(model.state_dict()) == names and 0 <= dfp.domain_accuracy <= 1


def test_without_noise_and_domain_loss_it_is_erm():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 4))
    other, tensors = deepcopy(model), batch()
    torch.manual_seed(1)
    plain_learner(model, tensors, DFPCallback(eps=0, alpha=1)).fit(3)
    torch.manual_seed(1)
    plain_learner(other, tensors[:2]).fit(3)
    assert_same_weights(model, other, 0)


def test_accumulated_halves_are_one_step():
    whole = nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.ReLU(), nn.Linear(8, 4))
    halves, tensors, heads = deepcopy(whole), batch(), []
    for model, bs in (whole, 6), (halves, 3):
        torch.manual_seed(1)
        dfp = DFPCallback(eps=0, alpha=0.5, n_domains=3, detach=False)
        plain_learner(model, tensors, dfp, GradientAccumulation(6), bs=bs).fit(1, 0.1)
        heads.append(dfp.head)
    assert_same_weights(whole, halves)
    assert_same_weights(*heads)


def test_the_domain_head_has_a_multiple_of_the_learning_rate():
    model, tensors, moves = small_resnet(), batch(), []
    for multiple in 1, 5:
        torch.manual_seed(1)
        dfp = Listening(lr_mult=multiple)
        plain_learner(deepcopy(model), tensors, dfp).fit(1, 0.1)
        moves.append(dfp.head.weight - dfp.first_head.weight)
    assert moves[0].abs().max() > 1e-4
    torch.testing.assert_close(moves[1], 5 * moves[0])


def test_every_skips_first_passes_and_keeps_the_strength():
    model, dfp, passes = small_resnet(), Listening(eps=0.1, every=3), []
    model.register_forward_pre_hook(lambda module, _: passes.append(1) if module.training else None)
    plain_learner(model, batch(), dfp).fit(6, 0)
    assert len(passes) == 6 + 2
    for exact, reused in zip(dfp.noises[:3], dfp.noises[3:6], strict=True):
        assert 0.9 < reused.norm() / exact.norm() < 1.1


def test_only_the_chosen_points_get_noise():
    noise = RandomNoiseCallback(0.5, sites='3.relu#2')
    plain_learner(small_resnet(), batch()[:2], noise).fit(1)
    assert list(noise.noise_ratio.index) == ['3.relu#2'] and noise.noise_ratio.iloc[0] > 0.1


@pytest.mark.parametrize('model, tensors, bs, message', [
    (nn.Sequential(nn.Flatten(), nn.Linear(3072, 4)), batch(), 6, 'no point'),
    (nn.Sequential(nn.Conv2d(3, 4, 32), nn.ReLU(), nn.Flatten()), batch(), 6, 'no nn.Linear'),
    (small_resnet(), batch()[:2], 6, 'no domain'),
    (small_resnet(), batch(domains=1), 6, 'at least 2'),
    (small_resnet(), batch(), 4, 'pass n_domains'),
])
def test_it_never_falls_back_to_erm(model, tensors, bs, message):
    with pytest.raises(UserError, match=message):
        plain_learner(model, tensors, DFPCallback(), bs=bs).fit(1)
