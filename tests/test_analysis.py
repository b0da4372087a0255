"""Gradient similarity, shift and maps, against plain versions and cases with a known answer."""
import itertools
import weakref
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import assert_same_weights, batch
from PIL import Image
from torch import nn

from dfp_nb import cli
from dfp_nb.core import UserError
from dfp_nb.explain import domain_evidence, fit_domain_head, grad_cam
from dfp_nb.models import create_model
from dfp_nb.shift import domain_shift, plot_shift, shift_of_features, verdict
from dfp_nb.similarity import domain_similarity, gradient_similarity, plot_domain_similarity

MODELS = {'resnet10t': {}, 'test_vit': {'img_size': 32}, 'test_convnext': {},
          'vit_small_patch14_reg4_dinov2': {'img_size': 32, 'depth': 2, 'patch_size': 8}}


def literal_similarity(model, x, y, domain):
    model, seen, sizes = deepcopy(model).eval().requires_grad_(), [], []
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for image, label in zip(x, y, strict=True):
        seen.clear()
        loss = F.cross_entropy(model(image[None]), label[None])
        sizes.append([g.abs().flatten() for g in torch.autograd.grad(loss, seen)])
    etas = [[torch.stack(site)[domain == own].mean(0).double() for own in domain.unique()]
            for site in zip(*sizes, strict=True)]
    return [np.mean([a @ b / a.norm() / b.norm() for a, b in itertools.combinations(site, 2)]) for site in etas]


@pytest.mark.parametrize('size', [1, 4, 7])
def test_gradient_similarity_is_equations_8_and_9_at_any_batch_size(size):
    model, (x, y, domain) = timm.create_model('resnet10t', num_classes=4).requires_grad_(False), batch(7)
    nn.init.ones_(model.layer4[0].bn2.weight)
    for block in (model.layer1, model.layer2, model.layer3):
        nn.init.ones_(block[0].bn2.weight)
    before = deepcopy(model)
    with torch.no_grad():
        found = gradient_similarity(model, zip(x.split(size), y.split(size), (5 * domain).split(size), strict=True))
    assert found.tolist() == pytest.approx(literal_similarity(model, x, y, domain), abs=1e-4)
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert_same_weights(model, before, 0)


def test_gradient_similarity_keeps_no_batch():
    alive = []

    def batches():
        for _ in range(6):
            x, y, domain = batch(shape=(3, 8, 8))
            alive.append(weakref.ref(x.untyped_storage()))
            assert sum(each() is not None for each in alive) <= 2
            yield x, y, domain

    assert len(gradient_similarity(create_model('small_cnn', 4, 8), batches())) == 5


@pytest.mark.parametrize('batches, message', [
    ([], 'no batches'), ([batch(domains=1)], 'at least two'), ([batch()[:2]], 'x, y, domain'),
    ([batch(), batch(shape=(3, 16, 16))], 'one size')])
def test_gradient_similarity_names_what_is_wrong(batches, message):
    with pytest.raises(UserError, match=message):
        gradient_similarity(create_model('small_cnn', 4, 32), batches)


def test_domain_similarity_of_orthogonal_domains():
    x = torch.eye(3).repeat_interleave(2, 0)
    found = domain_similarity([(x, torch.zeros(6), torch.arange(6) // 2)], names=['a', 'b', 'c'])
    assert list(found) == ['a', 'b', 'c'] and np.allclose(found, np.eye(3))


def test_grad_cam_of_a_pooled_network_is_its_class_activation_map():
    model, x = create_model('small_cnn', 4, 32), torch.rand(3, 3, 32, 48)
    y = torch.tensor([0, 1, 2])
    cam = torch.einsum('nchw,nc->nhw', model[:-3](x), model[-1].weight[y]).relu()
    cam = F.interpolate(cam[:, None], (32, 48), mode='bilinear')[:, 0]
    torch.testing.assert_close(grad_cam(model, x, y), (cam / cam.amax((1, 2), keepdim=True)).nan_to_num(0))


@pytest.mark.parametrize('name', MODELS)
def test_maps_on_each_kind_of_backbone(name):
    model, (x, y, domain) = timm.create_model(name, num_classes=4, **MODELS[name]), batch(domains=2)
    x = F.interpolate(x, 64) if not MODELS[name] else x
    model.get_classifier().weight.data[0].abs_()  # or a random network may have no evidence for any class
    head = fit_domain_head(model, [(x, y, domain)])
    for maps in grad_cam(model, x, y), domain_evidence(model, head, x, domain):
        assert maps.shape == (6, *x.shape[2:]) and maps.min() >= 0 and maps.max() == 1
        assert maps.std((1, 2)).max() > 0
    assert gradient_similarity(model, [(x, y, domain)]).between(0, 1).all()


def test_a_model_without_a_grid_has_no_map():
    with pytest.raises(UserError, match='no map'):
        grad_cam(create_model('mnist_mlp', 4, 32), batch()[0])


def test_correlation_shift_is_the_integral():
    "A colour agrees with the class 90% of the time on one side and 30% on the other, so the integral is 0.6."
    y, side = torch.randint(2, (2, 2000))
    colour = torch.where(torch.rand(2000) < torch.tensor([0.9, 0.3])[side], y, 1 - y)
    assert shift_of_features(colour[:, None] + torch.randn(2000, 2) / 20, y, side) == pytest.approx((0, 0.6), abs=0.07)


def test_other_class_sizes_are_no_shift():
    side = torch.randint(2, (2000,))
    y = (torch.rand(2000) < torch.tensor([0.15, 0.85])[side]).long()
    assert max(shift_of_features(y[:, None] + torch.randn(2000, 2) / 20, y, side)) < 0.07


def draw(root, colour_of, count=120):
    rng = np.random.default_rng(0)
    for domain, label, number in itertools.product(range(2), range(2), range(count)):
        (folder := root / f'site{domain}' / f'class{label}').mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(60, size=(8, 8, 3)) + 180 * np.eye(3)[colour_of(domain, label, rng)]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f'{number}.png')
    return root


@pytest.mark.parametrize('colour_of, kind', [
    (lambda domain, label, rng: domain, 'Mostly diversity'),
    (lambda domain, label, rng: domain ^ label ^ (rng.random() < 0.1), 'Mostly correlation'),
    (lambda domain, label, rng: label, 'Little shift')])
def test_inspect_tells_the_kind_of_shift(tmp_path, capsys, colour_of, kind):
    cli.inspect([str(draw(tmp_path / 'data', colour_of)), '--shift'])
    assert kind in capsys.readouterr().out


def test_too_little_data_gets_no_figure(folder):
    shifts = domain_shift(folder)
    assert shifts.isna().all(axis=None) and verdict(shifts).startswith('Too few')


def test_names_stay_text_in_plots():
    names = ['$x^$', 'b']
    for plot, columns in (plot_shift, ['diversity', 'correlation']), (plot_domain_similarity, names):
        axis = plot(pd.DataFrame(np.eye(2), names, columns))
        axis.figure.savefig('plot.png')
        assert [label.get_text() for label in axis.get_yticklabels()] == names
