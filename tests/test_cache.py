"""The feature cache changes no result, is shared, and survives damage and other writers."""
import multiprocessing
from pathlib import Path

import pytest
import torch
from conftest import fail_at_write, tiny, weights

from dfp_nb import cli
from dfp_nb.core import UserError
from dfp_nb.inputs.store import Store
from dfp_nb.models import create_model, freeze
from dfp_nb.models.frozen import Cut, cache_frozen

SCALE = {'mean': [0.5] * 3, 'std': [0.25] * 3}


@pytest.fixture(autouse=True)
def own_cache(folder, monkeypatch, tmp_path):
    monkeypatch.setenv('DFP_CACHE', str(tmp_path / 'cache'))


@pytest.fixture
def computed(monkeypatch):
    "The number of images in each pass through a frozen part."
    counts, real = [], Cut.below
    monkeypatch.setattr(Cut, 'below', lambda self, x: counts.append(len(x)) or real(self, x))
    return counts


def entries():
    return sorted(Path('cache/features').glob('*/*'))


def cheap(folder, out, method='erm', more='', arch='test_vit', **options):
    return tiny(folder, out, arch=arch, size=32, method=method, steps=4, **options,
                set=f'pretrained=false,lr=1e-4,frozen=0.7,views=2,precision=float32{more}')


@pytest.mark.parametrize('arch, size', [('test_vit', 32), ('test_resnet', 32), ('test_convnext', 32),
                                        ('test_efficientnet', 32), ('swin_tiny_patch4_window7_224', 64)])
@pytest.mark.parametrize('share', [0.5, 1])
def test_logits_and_gradients_are_the_whole_networks(arch, size, share, computed):
    freeze(model := create_model(arch, 3, size).eval(), share)
    x, trained = (torch.randint(256, (3, 3, size, size)) / 255 - 0.5) / 0.25, [
        weight for weight in model.parameters() if weight.requires_grad]
    expected = (logits := model(x)), torch.autograd.grad(logits.square().sum(), trained)
    cache_frozen(model, size, Store(1), **SCALE)
    computed.clear()
    for _ in range(2):
        torch.testing.assert_close(((logits := model(x)), torch.autograd.grad(logits.square().sum(), trained)),
                                   expected, atol=1e-4, rtol=1e-3)
    assert computed == [3]


@pytest.mark.parametrize('method, more, arch', [
    ('erm', '', 'test_vit'), ('dfp', '', 'test_vit'), ('dfp', ',dfp.sites=none', 'test_vit'), ('mat', '', 'test_vit'),
    ('mixup', '', 'test_vit'), ('mldg', '', 'test_vit'), ('erm', ',freeze_bn=true', 'test_resnet'),
    ('erm', '', 'test_resnet')])
def test_a_method_trains_the_same_with_and_without_the_cache(folder, method, more, arch):
    plain = cheap(folder, 'plain', method, more + ',feature_gb=0', arch)
    assert not entries()
    cached = cheap(folder, 'cached', method, more, arch)
    assert entries() and cached.results[-1]['val_loss'] == pytest.approx(plain.results[-1]['val_loss'], abs=1e-3)
    assert cached.results[-1]['train_loss'] == pytest.approx(plain.results[-1]['train_loss'], abs=1e-4)


def test_methods_share_entries_and_other_weights_do_not(folder, computed):
    cheap(folder, 'first')
    known = entries()
    computed.clear()
    cheap(folder.rename('moved'), 'second', 'dfp')
    assert entries() == known and computed == [2], 'only the check of the cut runs the frozen part'
    cheap('moved', 'third', seed=1)
    assert len(entries()) > 1.5 * len(known)


def test_a_run_with_views_resumes_exactly_over_a_damaged_cache(folder, monkeypatch):
    whole = cheap(folder, 'whole')
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        cheap(folder, 'cut')
    assert weights(cheap(folder, 'cut')) == weights(whole)
    for number, file in enumerate(entries()):
        data = file.read_bytes()
        file.write_bytes([b'', data[:50], data[:-8] + bytes(8)][number % 3])
    torch.testing.assert_close(cheap(folder, 'again').weights(), whole.weights(), atol=1e-4, rtol=0)


def write_many(first):
    store = Store(0.002)
    for number in range(first, first + 600):
        store.put(key := f'{number % 400:04x}'[::-1], key.encode() * 2000)
        assert store.get(key) in (None, key.encode() * 2000)


def test_two_writers_stay_within_the_bound():
    writers = [multiprocessing.get_context('fork').Process(target=write_many, args=[first]) for first in (0, 5)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert 0.5 < sum(file.stat().st_size for file in entries()) / (0.002 * 2 ** 30) <= 1.11


def test_clearing_deletes_only_features(capsys):
    Store(1).put('abc', b'features')
    Path('cache/features/ab/mine.txt').write_text('mine')
    cli.cache(['--clear'])
    assert [file.name for file in entries()] == ['mine.txt'] and capsys.readouterr().out.startswith('0.0 MB')
    assert Path('cache/features').stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_names_the_way_out(folder):
    Path('cache').write_text('a file in the way')
    with pytest.raises(UserError, match='feature_gb=0'):
        cheap(folder, 'run')
    assert cheap(folder, 'run', more=',feature_gb=0').finished
