"""The default chooses its candidate without the test domains, resumes, and obeys the user."""
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from conftest import fail_at_write, tiny, weights
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dfp_nb.core import UserError
from dfp_nb.deploy import deploy
from dfp_nb.evaluation import evaluate
from dfp_nb.experiments import choice, describe, train
from dfp_nb.experiments.safety import verdicts
from dfp_nb.export import export
from dfp_nb.predict import load_model
from dfp_nb.report import report
from dfp_nb.runs import Run
from dfp_nb.sweep import sweep

OWN = {'arch': 'local-dir:backbone', 'size': 32}


@pytest.fixture(autouse=True)
def backbone(folder, monkeypatch, tmp_path):
    "A tiny transformer in a folder, as a hospital might have one."
    monkeypatch.setenv('DFP_CACHE', str(tmp_path / 'cache'))
    model = timm.create_model('test_vit', depth=3, num_classes=0)
    timm.models._hub.save_for_hf(model, 'backbone', model_args={'depth': 3}, safe_serialization=True)
    return model


@pytest.fixture
def trained(monkeypatch):
    "The test domains of each trial that is run."
    calls, real = [], choice.carry_out
    monkeypatch.setattr(choice, 'carry_out', lambda each, out, notes: calls.append(each.data.tests) or real(each, out))
    return calls


def squares(sites='abc', rare=12):
    "Dark and bright images, which any features tell apart."
    rng = np.random.default_rng(0)
    for site in sites:
        for label, level, count in ('dark', 60, rare), ('bright', 190, 12):
            Path('easy', site, label).mkdir(parents=True)
            for number in range(count):
                pixels = rng.normal(level, 25, (32, 32, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(f'easy/{site}/{label}/{number}.png')
    return 'easy'


def test_easy_data_gets_the_probe_without_a_trial(trained):
    run, estimate = deploy(squares(), out='model', **OWN)
    assert not trained and run.config['settings']['candidate'] == 'probe' and run.config['method'] == 'erm'
    assert estimate['mean']['accuracy'] == 1 and set(estimate['choices']) == set('abc')
    assert 'leaves little to gain' in describe(run) and 'leaves little to gain' in report(run, format='html')
    assert len(json.loads(report(run.path / 'held-out', format='json'))) >= 3
    assert deploy('easy', out='model', **OWN)[1] == estimate


def test_the_probe_is_logistic_regression_on_every_source_image(folder):
    run = train(folder, 'stamp', set='candidate=probe,precision=float32', **OWN)
    shutil.rmtree('backbone')
    config = run.config
    model = timm.create_model(config['model']['arch'], **config['model']['arguments']).eval()
    model.load_state_dict(run.weights())
    files = sorted(folder.glob('*/*/*'))
    x = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    x = (x - torch.tensor(config['preprocessing']['mean']).view(3, 1, 1)) / torch.tensor(
        config['preprocessing']['std']).view(3, 1, 1)
    with torch.no_grad():
        features, logits = model.forward_head(model.forward_features(x), pre_logits=True).numpy(), model(x)
    y, test = np.array([file.parent.name for file in files]), np.array(['stamp' in file.parts for file in files])
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, class_weight='balanced'))
    reference.fit(features[~test], y[~test])
    np.testing.assert_allclose(logits.softmax(1), reference.predict_proba(features), atol=2e-3)
    assert evaluate(run, folder / 'stamp')['mean']['accuracy'] == run.summary['test_acc']['stamp']


def test_the_test_domain_has_no_say_in_the_choice(folder, trained):
    first = train(folder, 'stamp', set='candidate=auto', steps=3, out='first', **OWN)
    assert trained and all('stamp' in tests for tests in trained) and not (first.path / 'trials').exists()
    for old, new in ('0', 'x'), ('1', '0'), ('x', '1'):
        (folder / 'stamp' / old).rename(folder / 'stamp' / new)
    for file in folder.glob('stamp/2/*'):
        Image.open(file).rotate(90).save(file)
    second = train(folder, 'stamp', set='candidate=auto', steps=3, out='second', **OWN)
    assert first.config['choice'] == second.config['choice'] and weights(first) == weights(second)


def test_a_deployment_nests_its_choice_and_shares_its_trials(folder, trained, monkeypatch):
    monkeypatch.setattr(choice, 'race', lambda leads: next(leads) < 2)
    run, estimate = deploy(folder, set='candidate=auto', steps=2, out='model', **OWN)
    assert trained == [['chalk', 'ink'], ['neon', 'stamp']], "the model's own trial is a held-out run"
    assert all(site not in own['scores']['probe'] | own['scores']['deep'] for site, own in estimate['choices'].items())
    assert run.config['choice']['scores']['deep'] == {'chalk': estimate['domains']['chalk']['balanced_accuracy']}
    alone = train(folder, 'neon', set='candidate=auto', steps=2, out='alone', **OWN)
    assert alone.summary['test_metrics']['neon'] == estimate['domains']['neon']


@pytest.mark.parametrize('write', [1, 3, 9, 12])
def test_a_choice_resumes_wherever_it_was_cut(folder, monkeypatch, write):
    monkeypatch.setattr(choice, 'race', lambda leads: next(leads) < 2)
    options = {'set': 'candidate=auto,flip=false,zoom=0,blur=0,stain=0', 'steps': 2, **OWN}
    whole = train(folder, 'stamp', out='whole', **options)
    fail_at_write(monkeypatch, write)
    with pytest.raises(OSError, match='No space'):
        train(folder, 'stamp', **options)
    assert weights(train(folder, 'stamp', **options)) == weights(whole) and len(list(Path('runs').iterdir())) == 1
    with pytest.raises(UserError, match='holds another run'):
        train(folder, 'stamp', out='whole', **options | {'steps': 3})


def test_a_finished_run_is_never_taken_for_a_draft(folder):
    before = weights(run := train(folder, 'stamp', set='candidate=probe', out='run', **OWN))
    with pytest.raises(UserError, match='holds another run'):
        train(folder, 'stamp', out='run', **OWN)
    assert weights(run) == before and run.config['settings']['candidate'] == 'probe'


def test_the_user_overrules_the_test_of_the_changes(folder, monkeypatch):
    monkeypatch.setattr(choice, 'verdicts', lambda *given: [(kind, 'no') for kind, _ in given[-1]])
    run = train(folder, 'stamp', set='candidate=deep,rotate=true,zoom=1.5,precision=float32', steps=2, **OWN)
    settings = run.config['settings']
    assert (settings['rotate'], settings['flip'], settings['zoom'], settings['stain']) == (True, True, 1.5, 0)
    assert len(run.config['preprocessing']['views']) > 1

    files = sorted(folder.glob('stamp/*/*'))
    predictions, rows = zip(*load_model(run).probabilities(files), strict=True)
    right = [each.label == file.parent.name for each, file in zip(predictions, files, strict=True)]
    assert np.mean(right) == run.summary['test_acc']['stamp']
    session = onnxruntime.InferenceSession(export(run), providers=['CPUExecutionProvider'])
    found = session.run(None, {'images': np.stack([Image.open(file) for file in files])})[0]
    np.testing.assert_allclose(found, rows, atol=0.01)


def test_a_rare_class_keeps_its_label_and_its_probability(folder):
    for file in [*folder.glob('*/0/*')][::2]:
        file.unlink()
    run = train(folder, 'stamp', set='candidate=probe,precision=float32', **OWN)
    model, files = load_model(run), sorted(folder.glob('*/*/*'))
    predictions, rows = zip(*model.probabilities(files), strict=True)
    labels = [model.classes.index(each.label) for each in predictions]
    assert labels == (np.log(rows) - run.summary['shift']).argmax(1).tolist() != np.argmax(rows, 1).tolist()
    assert [each.confidence for each in predictions] == [row[label] for row, label in zip(rows, labels, strict=True)]
    stated = load_model(run, prevalence='0:0.1').probabilities(files)
    assert all(each.confidence == max(row) for each, row in stated)


def test_two_sites_and_one_site_need_no_option():
    run, estimate = deploy(squares('ab'), out='model', **OWN)
    assert 'no source domain can be held out' in estimate['choices']['a']['why'][0] and run.finished
    shutil.rmtree('easy/b')
    assert train('easy', **OWN).config['settings']['candidate'] == 'probe'


@pytest.mark.parametrize('options, method', [({}, 'erm'), ({'set': 'dfp.eps=0.01'}, 'dfp'), ({'method': 'dfp'}, 'dfp')])
def test_saying_how_to_train_leaves_no_choice(folder, options, method):
    config = train(folder, 'stamp', steps=1, **OWN | options).config
    assert (config['method'], config['settings']['candidate'], config['settings']['frozen']) == (method, None, 0.5)


@pytest.mark.parametrize('options, message', [
    ({'set': 'candidate=best'}, 'candidate cannot be'), ({'set': 'candidate=probe', 'method': 'dfp'}, 'takes no step'),
    ({'set': 'candidate=probe,lr=0.1'}, 'no effect'), ({'set': 'flip=false,rotate=true'}, 'no effect'),
    ({'set': 'zoom=0.5'}, 'zoom is 0.5'), ({'steps': 0}, 'steps is 0'), ({'arch': 'local-dir:absent'}, 'Unknown arch'),
    ({'arch': 'test_vit', 'set': 'weights=absent.pt'}, 'no file of weights'),
    ({'arch': 'test_resnet', 'set': 'weights=backbone/model.safetensors'}, 'its weights lack')])
def test_a_mistake_gets_a_message_and_leaves_nothing(folder, options, message):
    with pytest.raises(UserError, match=message):
        train(folder, 'stamp', out='run', **OWN | options)
    assert not Path('run').exists()


def test_a_sweep_takes_a_fixed_candidate_only(folder):
    with pytest.raises(UserError, match='cannot be auto'):
        sweep(folder, set='candidate=auto', dry_run=True, **OWN)
    sweep(folder, 'erm,dfp', 1, test_domain='ink', set='candidate=probe,frozen=0.7', steps=2, out='sweep', **OWN)
    assert {row['method'] for row in json.loads(report('sweep', format='json'))} == {'erm', 'dfp'}


def test_weights_come_from_a_file_and_a_run_knows_which(folder):
    state = timm.create_model('test_vit').state_dict()
    save_file(state, 'own.safetensors')
    options = {'arch': 'test_vit', 'size': 32, 'set': 'candidate=probe,weights=own.safetensors', 'out': 'run'}
    assert torch.equal(train(folder, 'stamp', **options).weights()['blocks.0.mlp.fc1.weight'],
                       state['blocks.0.mlp.fc1.weight'])
    save_file(timm.create_model('test_vit').state_dict(), 'own.safetensors')
    with pytest.raises(UserError, match='pretrained weights differ'):
        train(folder, 'stamp', **options)


@pytest.mark.parametrize('out', ['old', None])
def test_the_command_that_began_a_run_of_format_2_still_means_dfp(folder, monkeypatch, out):
    whole = tiny(folder, 'whole', method='dfp')
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, out, method='dfp')
    old = Run(out or next(Path('runs').iterdir()))
    config = {name: value for name, value in old.config.items() if name != 'choice'}
    del config['preprocessing']['views'], config['model']['weights'], config['settings']['candidate']
    old.write('config.json', config | {'format': 2})
    resumed = tiny(folder, out, method=None)
    assert (resumed.path, resumed.config['format'], weights(resumed)) == (old.path, 2, weights(whole))


def pooled(images):
    "Features that know colour, texture and where things are."
    x = images.float()
    maps = torch.cat([x[..., 1:, 1:], x.diff(dim=2)[..., 1:].abs(), x.diff(dim=3)[..., 1:, :].abs()], 1)
    return torch.nn.functional.adaptive_avg_pool2d(maps, 3).flatten(1).numpy()


@pytest.mark.parametrize('label, unsafe', [('side', {'flip', 'rotate'}), ('stripes', {'rotate'}), ('tint', {'stain'}),
                                           ('spots', set())])
def test_a_change_that_erases_the_label_is_found(label, unsafe):
    rng, y = np.random.default_rng(0), np.arange(160) % 2
    x = rng.normal(128, 10, (160, 3, 24, 24))
    x[y == 1, *{'side': np.s_[:, :, :8], 'stripes': np.s_[:, ::2], 'tint': np.s_[0,], 'spots': np.s_[:, 10:14, 10:14]}[
        label]] -= 6 if label == 'tint' else 110
    x[y == 0, *{'side': np.s_[:, :, -8:], 'stripes': np.s_[:, :, ::2]}.get(label, np.s_[:0,])] -= 110
    x = np.stack([np.roll(image, rng.integers(2, size=2), (1, 2)) for image in x]) if label == 'stripes' else x
    rows = pd.DataFrame({'y': y, 'domain': 'a', 'digest': [rng.bytes(8).hex() for _ in y]})
    images = torch.tensor(x.clip(0, 255)).byte()
    assert set(dict(verdicts(pooled, images, rows, [('flip', 1), ('rotate', 1), ('stain', 1.0)]))) == unsafe
