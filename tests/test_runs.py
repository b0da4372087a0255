"""A run is never lost, and never misreported."""
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import FIXTURES, TINY, contents, fail_at_write, flags, tiny, weights
from fastai.callback.core import Callback
from PIL import Image, ImageOps
from safetensors.torch import save_file

from dfp_nb.core import UserError
from dfp_nb.evaluation import evaluate
from dfp_nb.experiments import Experiment, describe
from dfp_nb.predict import load_model
from dfp_nb.runs import FORMAT, Run


def test_the_saved_model_is_the_selected_checkpoint(folder):
    run = tiny(folder, steps=12, set='score_test=every')
    best = max(run.results, key=lambda result: result['val_acc'])
    assert [result['step'] for result in run.results] == [2, 4, 6, 8, 10, 12]
    assert (run.summary['step'], run.summary['val_acc']) == (best['step'], best['val_acc'])
    assert weights(run) == weights(tiny(folder, 'short', steps=best['step'], set='warmup=3'))
    right = [Path(path).parent.name == label for path, label, _ in load_model(run).predict(folder / 'stamp')]
    assert sum(right) / len(right) == pytest.approx(run.summary['test_acc']['stamp'])
    assert sorted(contents(run)) == ['config.json', 'familiar.safetensors', 'mistakes.json', 'model.safetensors',
                                     'predictions.parquet', 'results.jsonl', 'seen.json',
                                     'seen.safetensors', 'summary.json']


@pytest.mark.parametrize('arch, recipe', [('resnet10t', 'paper'), ('test_vit', 'default')])
def test_the_weights_load_into_plain_timm(folder, arch, recipe):
    run = tiny(folder, method='dfp', arch=arch, recipe=recipe, size=32, steps=2, set='pretrained=false')
    tensors = run.tensors('model.safetensors')
    timm.create_model(arch, **run.config['model']['arguments']).load_state_dict(tensors)
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {torch.float32}
    assert run.config['methods']['dfp']['scale'] == {'paper': 'batch', 'default': 'relative'}[recipe]


def test_the_test_domain_has_no_say(folder):
    before = tiny(folder, 'before')
    for path in folder.glob('stamp/*/*'):
        ImageOps.invert(Image.open(path)).save(path)
    for old, new in ('0', 'x'), ('1', '0'), ('x', '1'):
        (folder / 'stamp' / old).rename(folder / 'stamp' / new)
    after = tiny(folder, 'after')
    assert weights(after) == weights(before) and after.results == before.results


def test_several_test_domains_or_none(folder):
    assert list(tiny(folder, 'two', test_domain='stamp,ink').summary['test_acc']) == ['ink', 'stamp']
    deployed = tiny(folder, 'none', test_domain=None).summary
    assert deployed['test_acc'] == {} and len(deployed['val_metrics']) == 4


def test_the_seed_decides_and_workers_and_cache_do_not(folder):
    first = weights(tiny(folder, 'first'))
    assert weights(tiny(folder, 'workers', set='workers=2,cache_gb=0')) == first
    assert weights(tiny(folder, 'seed', seed=1)) != first
    method = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method('spawn', force=True)
    try:
        assert weights(tiny(folder, 'spawned', set='workers=1')) == first
    finally:
        torch.multiprocessing.set_start_method(method, force=True)


@pytest.mark.parametrize('write', range(1, 10))
def test_a_run_cut_at_any_write_ends_as_a_whole_one(folder, monkeypatch, write):
    options = {'set': 'dfp.every=3,dfp.lr_mult=2'}
    whole = tiny(folder, 'whole', **options)
    fail_at_write(monkeypatch, write)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, **options)
    assert contents(tiny(folder, **options)) == contents(whole)


@pytest.mark.parametrize('changes', ['freeze_bn=true', 'freeze_bn=false'])
def test_resuming_with_batchnorm(folder, monkeypatch, changes):
    options = {'arch': 'test_resnet', 'size': 32, 'steps': 4, 'set': f'pretrained=false,{changes}'}
    whole = tiny(folder, 'whole', **options)
    fail_at_write(monkeypatch, 4)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, **options)
    assert contents(tiny(folder, **options)) == contents(whole)


def test_kill_9(folder):
    options = TINY | {'steps': 60, 'eval_every': 10}
    process = subprocess.Popen([Path(sys.executable).with_name('dfp-train'), folder, *flags(options), '--out=run'])
    while not Run('run').has('results.jsonl') and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -9 and not Run('run').has('summary.json')
    assert contents(tiny(folder, **options)) == contents(tiny(folder, 'whole', **options))


def test_a_folder_is_never_overwritten(folder, tmp_path):
    run = tiny(folder, method='dfp')
    before = contents(run)
    assert contents(tiny(shutil.copytree(folder, tmp_path / 'moved'), method='dfp')) == before
    with pytest.raises(UserError, match='dfp.eps was 0.005, now 0.1'):
        tiny(folder, set='dfp.eps=0.1')
    Image.new('RGB', (8, 8)).save(next(folder.glob('ink/0/*')))
    with pytest.raises(UserError, match='images or labels differ'):
        tiny(folder, method='dfp')
    with pytest.raises(UserError, match='lies in the data'):
        tiny(folder, folder)
    assert contents(run) == before and len(list(folder.iterdir())) == 4


class Diverge(Callback):
    def __init__(self, at: int = 5):
        self.at = at

    def after_loss(self):
        if self.train_iter + 1 == self.at:
            self.learn.loss = self.learn.loss_grad = self.loss_grad * float('nan')


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_weights(folder):
    for _ in range(2):
        with pytest.raises(UserError, match='not finite at step 3.*new --out'):
            tiny(folder, method='test_runs:Diverge', set='diverge.at=3')
    assert not Run('run').finished and Run('run').weights(Run('run').results[0])
    assert tiny(folder, 'new', method='test_runs:Diverge', set='diverge.at=99').finished


class Bare(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.pred.square().mean()


class Remembering(Callback):
    def __init__(self, weight=0.1):
        self.weight, self.state = weight, {'seen': 0, 'past': {'losses': [0.1], 'last': torch.ones(())}, 'note': None}

    def after_loss(self):
        past = self.state['past']
        self.learn.loss_grad = self.loss_grad + self.weight * sum(past['losses']) * past['last'] * self.pred.mean()
        self.state['seen'] += 1
        past |= {'losses': [*past['losses'], self.loss.item() / self.state['seen']], 'last': self.loss.detach()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize('method', ['test_runs:Bare', 'test_runs:Remembering', 'fastai.callback.mixup:MixUp',
                                    'fastai.callback.training:GradientClip', 'mat+fastai.callback.mixup:MixUp'])
def test_a_plain_fastai_callback_is_a_method(folder, monkeypatch, method):
    whole = tiny(folder, 'whole', method=method)
    assert weights(whole) != weights(tiny(folder, 'erm', method='erm'))
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, method=method)
    assert contents(tiny(folder, method=method)) == contents(whole)


def test_a_pickle_or_a_newer_run_is_refused(folder):
    run = tiny(folder)
    torch.save({'weight': torch.zeros(1)}, run.path / 'model.safetensors')
    with pytest.raises(UserError, match='damaged'):
        load_model(run)
    run.write('config.json', {'format': FORMAT + 1})
    with pytest.raises(UserError, match='Upgrade'):
        load_model(run)


@pytest.mark.parametrize('number', range(1, FORMAT + 1))
def test_a_run_of_each_format_opens_whole(number):
    run = Run(FIXTURES / f'run-format-{number}')
    assert run.config['format'] == number and run.summary['step'] in [result['step'] for result in run.results]
    assert describe(run).startswith('Unseen domains') and run.read('seen.json')
    expected = json.loads((FIXTURES / f'run-format-{number}.json').read_text())
    [prediction] = load_model(run).predict(FIXTURES / 'digit.png')
    assert prediction.label == expected['label']
    assert prediction.confidence == pytest.approx(expected['confidence'], abs=0.02)


def as_format_1(run):
    "Take out of `run` all that format 2 added, and give it another name."
    def without(entries, *names):
        return {name: value for name, value in entries.items() if name not in names}

    config, results = run.config, [without(result, 'shift', 'checksum') for result in run.results]
    if run.finished:
        run.write('summary.json', without(run.summary, 'shift', 'checksum', 'test_spread'))
    else:
        text = torch.tensor(list(json.dumps(results).encode()), dtype=torch.uint8)
        save_file(run.tensors('checkpoint.safetensors') | {'results': text}, run.path / 'checkpoint.safetensors')
    run.write('results.jsonl', results)
    run.write('config.json', without(config, 'shares', 'code') | {
        'format': 1, 'settings': without(config['settings'], 'prevalence', 'page', 'any_labels')})
    return Run(run.path.rename(f'{str(run.path)[:-8]}0123abcd'))


def test_the_same_command_resumes_format_1_and_then_finds_it_finished(folder, monkeypatch):
    whole = tiny(folder, 'whole')
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, None)
    old = as_format_1(Run(next(Path('runs').iterdir())))
    assert tiny(folder, None).path == old.path and weights(old) == weights(whole) and old.config['format'] == 1
    before = contents(as_format_1(old))
    assert contents(tiny(folder, None)) == contents(tiny(folder, old.path)) == before
    with pytest.raises(UserError, match='prevalence was None, now equal'):
        tiny(folder, old.path, set='prevalence=equal')


def test_the_estimate_for_a_new_site_leads_the_description(folder):
    run = tiny(folder, test_domain=None)
    assert describe(run).startswith('No domain was held out')
    run.write('estimate.json', evaluate(tiny(folder, 'held'), folder))
    text = describe(run)
    assert text.startswith('At a new site') and text.index('%') < text.index('Validation on the source domains')


def test_frozen_blocks_keep_their_weights_and_get_no_noise(folder):
    changes = {'pretrained': False, 'frozen': 0.5, 'zero_head': True}
    options = {'arch': 'test_vit', 'size': 32, 'bs': 2, 'steps': 4}
    start = Experiment(folder, 'stamp', 'dfp', 'default', 0, changes | options).learner().model.state_dict()
    assert not start['head.weight'].any()
    run = tiny(folder, method='dfp', set=changes, **options)
    end = run.tensors('model.safetensors')
    moved = {name.split('.')[1] for name in start if name.startswith('blocks') and not start[name].equal(end[name])}
    assert moved == {'3', '4', '5'} and start['pos_embed'].equal(end['pos_embed'])
    assert list(run.results[-1]['dfp']['noise_ratio']) == [f'blocks.{block}.mlp.act' for block in (3, 4, 5)]


def test_without_noise_the_default_dfp_is_erm(folder):
    erm, dfp = tiny(folder, 'erm', method='erm'), tiny(folder, 'dfp', set='dfp.eps=0,dfp.alpha=0.5')
    taught = tiny(folder, 'taught', set='dfp.eps=0,dfp.alpha=0.5,dfp.detach=false')
    losses = [run.results[-1]['val_loss'] for run in (erm, dfp, taught)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4) and losses[2] != pytest.approx(losses[0], abs=1e-4)


def test_evaluate_leaves_out_training_images_that_were_saved_again():
    rng = np.random.default_rng(0)
    for number in range(24):
        picture = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((96, 96), Image.BICUBIC)
        for root, suffix, wanted in ('old', 'png', number < 16), ('new', 'jpg', number >= 12):
            Path(root, str(number % 2)).mkdir(parents=True, exist_ok=True)
            if wanted:
                picture.save(f'{root}/{number % 2}/{number}.{suffix}', quality=95)
    found = evaluate(tiny('old', test_domain=None), 'new')
    assert found['domains']['all']['images'] == 8 and found['remarks'][0].startswith('4 images')


def test_pages_and_bit_depths_reach_prediction_and_evaluation(folder):
    def save(root, scale):
        for path in folder.glob('*/*/*'):
            file = Path(root, path.relative_to(folder)).with_suffix('.tif')
            file.parent.mkdir(parents=True, exist_ok=True)
            page = Image.fromarray(np.asarray(Image.open(path).convert('L'), np.uint16) * scale)
            Image.new('I;16', page.size).save(file, save_all=True, append_images=[page])

    save('twelve', 16)
    save('sixteen', 256)
    run = tiny('twelve', set='page=2')
    expected = [row for _, row in load_model(run).probabilities('twelve/stamp')]
    for changes in None, 'levels=0,65535':
        found = [row for _, row in load_model(run, set=changes).probabilities('sixteen/stamp')]
        np.testing.assert_allclose(found, expected, atol=0.01)
    blank = [row for _, row in load_model(run, set='page=1,levels=0,4095').probabilities('twelve/stamp')]
    assert np.ptp(blank, axis=0).max() < 1e-4 < np.ptp(expected, axis=0).max()
    assert evaluate(run, 'sixteen/stamp')['mean']['auroc'] == pytest.approx(
        run.summary['test_metrics']['stamp']['auroc'], abs=0.05)
