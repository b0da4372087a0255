"""Each comparison method against its equations, written with loops over the domains."""
import gzip
import itertools
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_weights, contents, fail_at_write, on, plain_learner, tiny
from PIL import Image
from scipy.optimize import brentq
from scipy.stats import norm
from torch import nn

from dfp_nb import callbacks
from dfp_nb.callbacks import METHODS
from dfp_nb.core import UserError
from dfp_nb.datasets import locate
from dfp_nb.inputs.tables import read_table
from dfp_nb.predict import load_model

DOMAINS = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


class Case:
    "A model before one step of `callback`, and after."

    def __init__(self, callback):
        self.x, self.y, self.domain = torch.randn(12, 5), torch.randint(3, (12,)), torch.arange(12) // 4
        self.after = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
        self.learn = plain_learner(self.after, (self.x, self.y, self.domain), callback)
        self.learn.fit(1, 0)
        self.model, self.nets, self.memory = deepcopy((self.after, callback.nets, callback.memory))
        self.learn.fit(1, 0.1)
        self.callback, self.weights = callback, list(self.model.parameters())
        self.features, self.logits = self.model[:2](self.x), self.model(self.x)
        self.risks = torch.stack([F.cross_entropy(self.logits[rows], self.y[rows]) for rows in DOMAINS])

    def gradient(self, loss):
        return torch.autograd.grad(loss, self.weights, create_graph=True)

    def check(self, gradient):
        gradient = self.gradient(gradient) if isinstance(gradient, torch.Tensor) else gradient
        expected = [weight - 0.1 * slope for weight, slope in zip(self.weights, gradient, strict=True)]
        torch.testing.assert_close(list(self.after.parameters()), expected, atol=1e-5, rtol=1e-4)


def test_coral():
    case = Case(callbacks.CORALCallback(weight=3))
    pairs = itertools.combinations([case.features[rows] for rows in DOMAINS], 2)
    gaps = [F.mse_loss(a.mean(0), b.mean(0)) + F.mse_loss(a.T.cov(), b.T.cov()) for a, b in pairs]
    case.check(case.risks.mean() + sum(gaps))


def test_mmd():
    def kernel(a, b):
        gammas = np.logspace(-3, 3, 7)
        return sum(torch.exp(-gamma * (u - v).square().sum()) for u in a for v in b for gamma in gammas) / 16

    case = Case(callbacks.MMDCallback(weight=3))
    pairs = itertools.combinations([case.features[rows] for rows in DOMAINS], 2)
    case.check(case.risks.mean() + sum(kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs))


@pytest.mark.parametrize('anneal, weight', [(1, 7), (2, 1)])
def test_irm(anneal, weight):
    case = Case(callbacks.IRMCallback(weight=7, anneal=anneal))
    slopes = ((case.logits.softmax(1) - F.one_hot(case.y, 3)) * case.logits).sum(1)
    penalty = sum(slopes[rows[::2]].mean() * slopes[rows[1::2]].mean() for rows in DOMAINS) / 3
    case.check(case.risks.mean() + weight * penalty)


def test_vrex():
    case = Case(callbacks.VRExCallback(weight=7, anneal=0))
    case.check(case.risks.mean() + 7 * case.risks.var(correction=0))


def test_groupdro():
    case = Case(callbacks.GroupDROCallback(eta=0.5))
    case.check((2 * 0.5 * case.risks.detach()).softmax(0) @ case.risks)


def test_dann():
    case = Case(callbacks.DANNCallback(weight=2, grad_penalty=0.5, width=4))
    own = F.cross_entropy(case.nets['discriminator'](case.features), case.domain, reduction='sum')
    [slope] = torch.autograd.grad(own, case.features, create_graph=True)
    own = own / 12 + 0.5 * slope.square().sum() / 12
    case.check(case.risks.mean() - 2 * own)
    case.nets.zero_grad()
    own.backward()
    torch.optim.SGD(case.nets.parameters(), 0.1).step()
    assert_same_weights(case.callback.nets, case.nets)


def test_mixup():
    case = Case(callbacks.MixupCallback(alpha=2))
    candidates = [torch.arange(12).roll(shift) for shift in (4, -4)]
    [other] = [rows for rows in candidates if torch.equal(case.y[rows], case.callback.other_labels)]
    shares = case.callback.shares[:, None]
    targets = shares * F.one_hot(case.y, 3) + (1 - shares) * F.one_hot(case.y[other], 3)
    case.check(F.cross_entropy(case.model(shares * case.x + (1 - shares) * case.x[other]), targets))


def test_rsc():
    case = Case(callbacks.RSCCallback())
    keep = torch.ones(12, 6).scatter(1, case.model[2].weight[case.y].topk(2).indices, 0)
    fall = (case.logits.softmax(1) - case.model[2](case.features * keep).softmax(1))[range(12), case.y]
    keep[fall.topk(8, largest=False).indices] = 1
    case.check(F.cross_entropy(case.model[2](case.features * keep), case.y))


def test_sagnet():
    case = Case(callbacks.SagNetCallback(weight=2))
    features, other, share = case.features, case.callback.partners, case.callback.shares
    mean, variance = features.mean(1, keepdim=True), features.var(1, keepdim=True) + 1e-5
    content = (features - mean) / variance.sqrt()
    restyled = (content * (share * variance + (1 - share) * variance[other]).sqrt()
                + share * mean + (1 - share) * mean[other])
    style_logits = case.nets['style'](content[other].detach() * variance.sqrt() + mean)
    confusion = F.cross_entropy(style_logits, torch.ones(12, 3) / 3)
    case.check(F.cross_entropy(case.model[2](restyled), case.y) + 2 * confusion)


def test_mtl():
    case = Case(callbacks.MTLCallback(ema=0.9))
    last = case.model[2]
    marginals = torch.cat([0.9 * case.features[rows].mean(0).expand(4, -1) for rows in DOMAINS])
    logits = F.linear(torch.cat([case.features, marginals], 1), torch.cat([last.weight, last.context], 1), last.bias)
    case.check(F.cross_entropy(logits, case.y))
    assert case.after[2].context.abs().max() > 1e-3


def test_andmask():
    case, expected = Case(callbacks.ANDMaskCallback()), []
    for a, b, c in zip(*map(case.gradient, case.risks), strict=True):
        agree = (a * b > 0) & (b * c > 0)
        expected.append(torch.where(agree, (a + b + c) / 3 * agree.numel() / agree.sum(), 0))
    case.check(expected)


def test_iga():
    case = Case(callbacks.IGACallback(weight=2))
    flat = [torch.cat([slope.flatten() for slope in case.gradient(loss)]) for loss in (case.risks.mean(), *case.risks)]
    case.check(case.risks.mean() + 2 * sum((own - flat[0]).square().sum() for own in flat[1:]))


def test_mldg():
    case = Case(callbacks.MLDGCallback(beta=2, meta_test=1))
    *trained, tested = (DOMAINS[turn] for turn in case.callback.turns)
    total = [0] * 4
    for rows in trained:
        copy = deepcopy(case.model)
        copy.zero_grad()
        F.cross_entropy(copy(case.x[rows]), case.y[rows]).backward()
        torch.optim.Adam(copy.parameters(), 0.1).step()
        (2 * F.cross_entropy(copy(case.x[tested]), case.y[tested])).backward()
        total = [so_far + weight.grad / 3 for so_far, weight in zip(total, copy.parameters(), strict=True)]
    case.check(total)


def test_sd():
    case = Case(callbacks.SDCallback(weight=3))
    case.check(case.risks.mean() + 3 * case.logits.square().mean())


def test_selfreg():
    case = Case(callbacks.SelfRegCallback())
    (a, b), mix, projected = case.callback.orders, case.callback.mix, case.nets['projection'](case.features)
    assert all(sorted(order.tolist()) == list(range(12)) and torch.equal(case.y[order], case.y) for order in (a, b))
    alone = F.mse_loss(case.logits, case.logits[a]) + 0.3 * F.mse_loss(case.features, projected[a])
    mixed = (F.mse_loss(case.logits, mix * case.logits[a] + (1 - mix) * case.logits[b])
             + 0.3 * F.mse_loss(case.features, mix * projected[a] + (1 - mix) * projected[b]))
    case.check(case.risks.mean() + min(1, case.risks.mean().item()) * (mix * alone + (1 - mix) * mixed))


@pytest.mark.parametrize('anneal, weight', [(0, 7), (0.5, 0)])
def test_fishr(anneal, weight):
    case = Case(callbacks.FishrCallback(weight=7, anneal=anneal, ema=0.8))
    each = torch.stack([torch.cat([slope.flatten() for slope in case.gradient(F.cross_entropy(logits, y))[2:]])
                        for logits, y in zip(case.logits, case.y, strict=True)])
    now = torch.stack([each[rows].var(0, correction=0) for rows in DOMAINS])
    smooth = (0.8 * 0.2 * now.detach() + 0.2 * now) / 0.2  # the step before saw the same batch and weights
    case.check(case.risks.mean() + weight * sum(F.mse_loss(own, smooth.mean(0)) for own in smooth) / 3)


def test_eqrm():
    def quantile(risks):
        width = 1.06 * risks.std(ddof=1) * 3 ** -0.2
        return brentq(lambda q: norm.cdf(q, risks, width).mean() - 0.9, -10, 10, xtol=1e-14)

    case = Case(callbacks.EQRMCallback(quantile=0.9, anneal=0))
    risks = case.risks.detach().double().numpy()
    slopes = [(quantile(risks + step) - quantile(risks - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    case.check(case.risks @ torch.tensor(slopes).float())
    assert case.learn.recorder.losses[-1] == pytest.approx(quantile(risks), abs=1e-4)


def balanced(logits, targets, y):
    return torch.stack([F.cross_entropy(logits[y == label], targets[y == label]) for label in y.unique()]).mean()


def test_cdann():
    case = Case(callbacks.CDANNCallback(weight=2, width=4))
    own = balanced(case.nets['discriminator'](case.features + case.nets['classes'](case.y)), case.domain, case.y)
    case.check(case.risks.mean() - 2 * own)
    case.nets.zero_grad()
    own.backward()
    torch.optim.SGD(case.nets.parameters(), 0.1).step()
    assert_same_weights(case.callback.nets, case.nets)


def test_erdg():
    case = Case(callbacks.ERDGCallback(weight=2, other_weight=3, own_weight=0.5, width=4))

    def mean(kind, rows_of):
        parts = [(case.nets[f'{kind}{domain}'], rows_of(case.domain, domain)) for domain in range(3)]
        return sum(balanced(net(case.features[rows]), case.y[rows], case.y[rows]) for net, rows in parts) / 3

    domain_loss = F.cross_entropy(case.nets['discriminator'](case.features), case.domain)
    case.check(case.risks.mean() - 2 * domain_loss + 3 * mean('shared', torch.ne) - 0.5 * mean('reversed', torch.eq))
    case.nets.zero_grad()
    (domain_loss + mean('shared', torch.eq) + mean('reversed', torch.eq)).backward()
    torch.optim.SGD(case.nets.parameters(), 0.1).step()
    assert_same_weights(case.callback.nets, case.nets)


def test_fish():
    case = Case(callbacks.FishCallback(meta_lr=0.3))
    inner = deepcopy(case.model)
    for rows in (DOMAINS[turn] for turn in case.callback.turns):
        inner.zero_grad()
        F.cross_entropy(inner(case.x[rows]), case.y[rows]).backward()
        torch.optim.SGD(inner.parameters(), 0.1).step()
    case.check([0.3 * (old - new) / 0.1 for old, new in zip(case.weights, inner.parameters(), strict=True)])


def test_miro():
    case = Case(callbacks.MIROCallback(weight=2, lr_mult=1))
    first = case.features.detach()
    case.model, nets = deepcopy((case.after, case.callback.nets))
    case.weights, variance = list(case.model.parameters()), F.softplus(*nets.parameters()) + 1e-5
    assert variance.tolist() == pytest.approx([0.1] * 6, abs=0.01)
    case.learn.fit(1, 0.1)
    bound = ((case.model[:2](case.x) - first).square() / variance + variance.log()).mean() / 2
    case.check(F.cross_entropy(case.model(case.x), case.y) + 2 * bound)


def test_gut():
    case = Case(callbacks.GUTCallback(gamma=2, step_size=3, inner_steps=4, every=1, rounds=1, batches=1))
    x = case.x.clone().requires_grad_()
    for _ in range(4):
        gain = F.cross_entropy(case.model(x), case.y) - 2 * F.mse_loss(case.model[:2](x), case.features.detach())
        x = x + 3 * torch.autograd.grad(gain, x)[0]
    case.check(case.risks.mean())
    seen = []
    case.learn.fit(20, 0, cbs=on('after_pred', lambda learn: seen.extend(zip(learn.x, learn.y, strict=True))))
    torch.testing.assert_close(case.callback.memory['x'], x)
    found = [torch.cat([case.x, x]).sub(image).norm(dim=1).argmin().item() for image, _ in seen]
    assert 0.4 < np.mean(np.array(found) >= 12) < 0.6
    assert [case.y[row % 12] for row in found] == [label for _, label in seen]


def test_ncdg():
    x, y, callback = torch.rand(6, 3, 5, 5), torch.arange(6) % 3, callbacks.NCDGCallback(2, 0.5, threshold=0.6)
    after = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    model, twins, idle = deepcopy(after), [], torch.ones(8, dtype=torch.bool)
    plain_learner(after, (x, y), callback, on('after_pred', lambda _: twins.append(callback.twin)), bs=3).fit(1, 0.1)
    for images, twin, labels in zip(x.split(3), twins, y.split(3), strict=True):
        assert idle.any() and not torch.equal(images, twin)
        levels = [torch.stack([(row - row.min()) / (row.max() - row.min()) for row in model[:4](each)])
                  for each in (images, twin)]
        losses = [F.cross_entropy(model(each), labels) - 2 * level[:, idle].mean()
                  for each, level in zip((images, twin), levels, strict=True)]
        first, second = (torch.cat([slope.flatten() for slope in torch.autograd.grad(
            loss, list(model.parameters()), create_graph=True)]) for loss in losses)
        model.zero_grad()
        (sum(losses) + 0.5 * (first - second).norm()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        idle = idle & (torch.cat(levels) <= 0.6).all(0)
    assert_same_weights(after, model, 1e-4)


@pytest.mark.parametrize('name', ['coral', 'mmd', 'irm', 'vrex', 'mixup', 'andmask', 'iga', 'mldg', 'fishr', 'eqrm',
                                  'fish'])
def test_an_absent_domain_counts_for_nothing(name):
    x, y, domain, models = torch.randn(7, 5), torch.randint(3, (7,)), torch.tensor([0, 1, 0, 0, 1, 0, 1]), []
    at_once = {'anneal': 0} if name in ('fishr', 'eqrm') else {}
    for count, ids in (2, domain), (3, domain * 2):
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)))
        plain_learner(models[-1], (x, y, ids), METHODS[name].callback(n_domains=count, **at_once)).fit(1, 0.1)
    assert_same_weights(*models)


@pytest.mark.parametrize('method, changes', [
    *((name, {'irm': 'irm.anneal=3', 'vrex': 'vrex.anneal=1', 'gut': 'gut.every=1,gut.batches=1'}.get(name, ''))
      for name in METHODS),
    ('dfp+ldat+coral', 'average=swad'), ('mat+iga', 'mat.redraw=true'), ('dfp+irm+mixstyle+rsc', 'irm.anneal=1')])
def test_every_method_trains_resumes_and_predicts(folder, monkeypatch, method, changes):
    whole = tiny(folder, 'whole', method=method, set=changes)
    assert method == 'erm' or whole.results != tiny(folder, 'erm', method='erm').results
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, method=method, set=changes)
    assert contents(tiny(folder, method=method, set=changes)) == contents(whole)
    right = [Path(path).parent.name == label for path, label, _ in load_model(whole).predict(folder / 'stamp')]
    assert np.mean(right) == pytest.approx(whole.summary['test_acc']['stamp'])


@pytest.mark.parametrize('arch, changes', [('test_vit', 'precision=bfloat16'), ('test_resnet', 'freeze_bn=true')])
@pytest.mark.parametrize('method', METHODS)
def test_every_method_on_a_transformer_in_bfloat16_and_on_a_folded_resnet(folder, method, arch, changes):
    run = tiny(folder, method=method, arch=arch, size=32, bs=2, steps=2, set=f'pretrained=false,{changes}')
    assert np.isfinite(run.results[-1]['train_loss'])


@pytest.mark.parametrize('method', ['dfp+noise', 'mat+ldat', 'coral+coral', 'mixup+dfp', 'mixup+at', 'dfp+iga',
                                    'andmask+mldg', 'rsc+sagnet'])
def test_a_senseless_combination_is_refused_by_name(method):
    with pytest.raises(UserError, match='cannot be combined') as error:
        tiny('digits', method=method)
    assert all(name in str(error.value).replace('_', '') for name in method.split('+'))


def test_mnist_from_idx_files(tmp_path, monkeypatch):
    monkeypatch.setenv('DFP_CACHE', str(tmp_path / 'cache'))
    digits, pictures = np.arange(1200, dtype=np.uint8) % 10, np.zeros((1200, 28, 28), np.uint8)
    pictures[:, 13:15, 4:24] = 255
    (tmp_path / 'idx').mkdir()
    (tmp_path / 'idx/t10k-images-idx3-ubyte.gz').write_bytes(gzip.compress(bytes(16) + pictures.tobytes()))
    (tmp_path / 'idx/t10k-labels-idx1-ubyte.gz').write_bytes(gzip.compress(bytes(8) + digits.tobytes()))

    table = read_table(locate('ColoredMNIST:idx'))
    low, numbers = table.label == 'low', table.path.map(lambda path: int(Path(path).stem))
    green = table.path.map(lambda path: Image.open(path).getpixel((14, 14)) == (0, 255, 0))
    assert (low == (digits[numbers] < 5)).mean() == pytest.approx(0.75, abs=0.04)
    assert (green == low).groupby(table.domain).mean().tolist() == pytest.approx([0.1, 0.8, 0.9], abs=0.05)

    for domain, path in read_table(locate('rotated-mnist:idx')).groupby('domain').path.first().items():
        rows, columns = np.nonzero(np.asarray(Image.open(path)) > 127)
        _, axes = np.linalg.eigh(np.cov(columns, rows))
        assert np.degrees(np.arctan(-axes[1, 1] / axes[0, 1])) == pytest.approx(int(domain), abs=3)
    with pytest.raises(UserError, match='IDX files'):
        locate(f'ColoredMNIST:{tmp_path / "cache"}')
