"""From a deployed model to a new site: patients, a threshold, flags, adaptation and the card."""
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import FIXTURES, contents, fail_at_write, tiny
from PIL import Image

from dfp_nb import cli
from dfp_nb.adapt import adapt, folds
from dfp_nb.card import card
from dfp_nb.core import UserError
from dfp_nb.datasets import load_table
from dfp_nb.deploy import deploy
from dfp_nb.evaluation import evaluate
from dfp_nb.experiments import train
from dfp_nb.export import export
from dfp_nb.inspection import inspect
from dfp_nb.learner import default_learner
from dfp_nb.predict import load_model
from dfp_nb.report import FORMATS, report
from dfp_nb.runs import FORMAT, Run
from dfp_nb.runs.predictions import held_out, scores_of
from dfp_nb.tables import predict_table
from dfp_nb.threshold import set_threshold

NAMES = 'path_column=file,label_column=finding,domain_column=hospital'


@pytest.fixture(scope='module')
def scans():
    "Eights are ill. Each patient has three images."
    table = load_table('digits')[0].query('label in ["3", "8", "9"]')
    finding = np.where(table.label == '8', 'ill', 'well')
    number = table.groupby([table.domain, finding]).cumcount() // 3
    return pd.DataFrame({'file': table.path, 'finding': finding, 'hospital': table.domain.replace('ink', '<b>$ink$'),
                         'Patient': 'Ada ' + table.domain + finding + number.astype(str), 'age': '07'})


@pytest.fixture(scope='module')
def deployed(scans, tmp_path_factory):
    options = {'arch': 'small_cnn', 'size': 16, 'steps': 60, 'group': 'Patient', 'set': f'{NAMES},flip=false'}
    known, out = scans[scans.hospital != 'stamp'], tmp_path_factory.mktemp('deployed') / 'model'
    run, estimate = deploy(known, 'erm', out=out, **options)
    assert deploy(known, 'erm', out=out, **options)[1] == estimate
    return run


@pytest.fixture
def model(deployed):
    return Run(shutil.copytree(deployed, 'model'))


@pytest.fixture
def new(scans):
    "A hospital whose pictures are turned. Its table names no hospital."
    Path('new').mkdir()
    table = scans[scans.hospital == 'stamp'].drop(columns='hospital').reset_index(drop=True)
    for number, file in enumerate(table.file):
        Image.open(file).rotate(20, fillcolor='white').save(f'new/{number:03}.png')
    table.assign(file=[f'new/{number:03}.png' for number in table.index]).to_csv('new.csv', index=False)
    return pd.read_csv('new.csv', dtype=str)


def printed(capsys, command, words):
    capsys.readouterr()
    command(words.split())
    return capsys.readouterr()


def predicted(capsys, words):
    return pd.read_csv(io.StringIO(printed(capsys, cli.predict, words).out), dtype=str, keep_default_na=False)


def test_a_deployment_keeps_one_model_and_each_prediction_once(model):
    assert [len(list(model.path.rglob(name))) for name in ('model.safetensors', 'predictions.parquet')] == [1, 1]
    table, estimate = held_out(model), model.estimate
    assert len(table) == sum(model.summary['images'].values()) and table.path.is_unique
    assert scores_of(table, model.config['classes']) == estimate['domains']
    low, high = estimate['next_site']['accuracy']
    assert low < estimate['worst']['accuracy'] <= estimate['mean']['accuracy'] < high
    assert '3 sites tell little' in report(model.path) and 'erm' in report(model.path / 'held-out')
    with pytest.raises(UserError, match='keeps no model'):
        load_model(next(model.path.glob('held-out/runs/*')))


def test_a_table_keeps_its_columns_and_the_run_remembers_their_names(model, new, capsys):
    rows = predicted(capsys, 'model new.csv')
    pd.testing.assert_frame_equal(rows[list(new)], new)
    assert list(rows)[-2:] == ['label', 'confidence'] and rows.label.equals(predicted(capsys, 'model new').label)
    patients = predicted(capsys, 'model new.csv --per-patient --probabilities')
    assert list(patients) == ['Patient', 'finding', 'age', 'images', 'label', 'confidence', 'p_ill', 'p_well']
    found = evaluate(model, 'new.csv')
    assert found['domains']['all']['accuracy'] == (rows.label == rows.finding).mean()
    assert found['patients']['domains']['all']['accuracy'] == (patients.label == patients.finding).mean()
    assert {each['patient']: each['label'] for each in found['patients']['each']} == dict(
        zip(patients.Patient, patients.label, strict=True))
    new.rename(columns={'file': 'path', 'finding': 'label'}).drop(columns='Patient').to_csv('usual.csv', index=False)
    assert evaluate(model, 'usual.csv')['mean'] == found['mean']
    assert list(predicted(capsys, 'model usual.csv')) == ['path', 'label', 'age', 'predicted_label', 'confidence']


def test_a_row_without_its_image_keeps_its_place(model, new, capsys):
    whole = predicted(capsys, 'model new.csv')
    Path(new.file[1]).unlink()
    with pytest.raises(SystemExit):
        cli.predict(['model', 'new.csv'])
    rows = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str, keep_default_na=False)
    assert rows.label[1] == rows.confidence[1] == '' and rows.label.drop(1).equals(whole.label.drop(1))


def test_dataframes_and_pictures_give_what_files_give(model, new):
    pictures, classifier = new.assign(file=[Image.open(file) for file in new.file]), load_model(model)
    assert predict_table(classifier, pictures).confidence.equals(predict_table(classifier, 'new.csv').confidence)
    assert [each.label for each in classifier.predict([pictures.file[0], new.file[1]])] == [
        each.label for each in classifier.predict(new.file[:2])]
    assert evaluate(model, pictures) == evaluate(model, new) == evaluate(model, 'new.csv')
    assert inspect(pictures.assign(hospital='new'), NAMES, group='Patient').counts.new.sum() == len(new)


def test_a_threshold_is_used_by_prediction_evaluation_and_export(model, new, capsys):
    before = predicted(capsys, 'model new').label
    assert 'predictive value' in printed(capsys, cli.threshold, 'model --sensitivity 0.98 --prevalence 0.02').out
    point, table = model.read('threshold.json'), held_out(model)
    alarm, ill = table.p_ill > point['threshold'], table.y == 0
    assert point['positive'] == 'ill' and alarm[ill].mean() == point['pooled']['sensitivity'][0] >= 0.98
    assert (~alarm[~ill]).mean() == point['pooled']['specificity'][0]
    rows = predicted(capsys, 'model new --probabilities')
    assert (rows.label == 'ill').equals(rows.p_ill.astype(float) > point['threshold']) and not rows.label.equals(before)
    assert predicted(capsys, 'model new --prevalence ill:0.01').label.equals(rows.label)
    assert evaluate(model, new)['mean']['accuracy'] == (rows.label == new.finding).mean()
    session = onnxruntime.InferenceSession(export(model, prevalence='ill:0.01'))
    [found] = session.run(None, {'images': np.stack([Image.open(file) for file in new.file])})
    weights = json.loads(session.get_modelmeta().custom_metadata_map['label_weights'])
    assert np.array(['ill', 'well'])[(found * weights).argmax(1)].tolist() == rows.label.tolist()


@pytest.mark.parametrize('arguments, message', [({'positive': 'il'}, "Did you mean 'ill'"),
                                                ({'sensitivity': 95}, 'such as 0.95'), ({'prevalence': 2}, 'shares')])
def test_a_bad_threshold_leaves_the_old_one(model, arguments, message):
    point = set_threshold(model)
    with pytest.raises(UserError, match=message):
        set_threshold(model, **arguments)
    assert model.read('threshold.json') == point


def test_strange_images_are_flagged_and_can_go_unanswered(model, scans, capsys):
    Path('odd').mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(2, size=(20, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(255 * pixels).save(f'odd/{number}.png')
    output, flags = printed(capsys, cli.predict, 'model odd'), predicted(capsys, 'model odd --flags --abstain')
    flagged = flags.unfamiliar == 'true'
    assert output.out.startswith('path,label,confidence\n') and f'{flagged.sum()} of 20 images' in output.err
    assert flagged.any() and (flags.label == '').equals(flagged)
    own = predict_table(load_model(model, min_confidence=0.8), scans[scans.hospital != 'stamp'])
    assert own.unfamiliar.mean() < 0.1 and (own.label == '').equals(own.confidence < 0.8)


@pytest.mark.parametrize('unlabelled', ['', '--unlabelled'])
def test_every_command_takes_an_adapted_run(model, new, capsys, unlabelled):
    set_threshold(model, sensitivity=0.9)
    before = contents(model)
    new[::2].to_csv('few.csv', index=False)
    text = printed(capsys, cli.adapt, f'model few.csv --out site {unlabelled}').out
    assert ('not measured' if unlabelled else 'cross-validated there by patient') in text and contents(model) == before
    site, first = Run('site'), contents(Run('site'))
    assert printed(capsys, cli.adapt, f'model few.csv --out site {unlabelled}').out == text and contents(site) == first
    assert site.read('threshold.json')['sensitivity'] == 0.9 and site.summary['checksum'] != model.summary['checksum']
    assert evaluate(site, new)['domains']['all']['images'] == (len(new) if unlabelled else len(new) // 2)
    assert all(report(site.path, format=form) for form in FORMATS) and 'was adapted' in card(site)
    assert len(predicted(capsys, 'site new')) == len(new) and export(site).is_file() and set_threshold(site)
    assert adapt(site, 'new', unlabelled=True).finished


def test_labels_help_at_a_shifted_site(model, new):
    few = new.groupby('finding').head(21)
    site, rest = adapt(model, few), new.drop(few.index)
    before, after = (evaluate(run, rest)['mean']['balanced_accuracy'] for run in (model, site))
    assert after > max(before, 0.8)
    assert site.estimate['before']['all']['accuracy'] == evaluate(model, few)['mean']['accuracy']


def test_cross_validation_keeps_patients_whole():
    rows = pd.DataFrame({'label': [*'ab'] * 30, 'family': np.arange(60) // 5})
    splits = folds(rows)
    assert sorted(np.concatenate([scored for _, scored in splits])) == list(range(60))
    assert not any(set(rows.family[fit]) & set(rows.family[scored]) for fit, scored in splits)


def test_bad_input_gets_a_message_and_leaves_nothing(model, new, scans):
    before = contents(model)
    cases = {'does not know the class': {'data': new.replace('ill', 'sick')},
             'of one class': {'data': new[new.finding == 'ill']},
             'too few images of ill': {'data': new.assign(Patient=new.Patient.where(new.finding == 'well', 'Bo'))},
             'too few to tell': {'data': new[:4], 'unlabelled': True},
             'several sites': {'data': scans}, 'trained on all of these': {'data': scans[scans.hospital == 'neon']},
             'another run': {'data': new, 'out': 'model'}, 'inside the run': {'data': new, 'out': 'model/site'},
             'other files': {'data': new, 'out': 'new'}}
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            adapt(model, **{'out': 'site'} | arguments)
        assert not Path('site').exists() and contents(model) == before


def test_an_interrupted_adaptation_is_finished_and_another_is_refused(model, new, monkeypatch):
    fail_at_write(monkeypatch, 3)
    with pytest.raises(OSError, match='No space'):
        adapt(model, new, 'site')
    assert not Run('site').finished and adapt(model, new, 'site').finished
    with pytest.raises(UserError, match='other images'):
        adapt(model, new[10:], 'site')


@pytest.mark.parametrize('number', range(1, FORMAT + 1))
@pytest.mark.parametrize('unlabelled', [False, True])
def test_a_run_of_each_format_can_be_adapted_and_has_a_card(number, unlabelled):
    old, stamps = Run(FIXTURES / f'run-format-{number}'), load_table('digits')[0].query('domain == "stamp"')
    site = adapt(old, stamps[::5], 'site', unlabelled)
    assert site.config['format'] == FORMAT and evaluate(site, stamps[1::5])['domains']
    assert 'Limits' in card(old) and 'Limits' in card(site) and report('site', format='html')


def test_the_card_holds_no_image_patient_or_path(model, scans):
    set_threshold(model)
    page = card(model)
    assert all(f'<h2>{title}' in page for title in ['Data', 'Method', 'Estimate', 'Operating point', 'Patients', 'ROC',
                                                    'Calibration', 'When the model abstains', 'Limits'])
    assert page.count('<img') == 3 and '<b>' not in page and '&lt;b&gt;$ink$' in page
    shared = scans.assign(Patient=scans.Patient.where(scans.index % 20 > 0, 'Ada Byron'))
    other = train(shared, 'stamp', 'erm', arch='small_cnn', size=16, steps=2, group='Patient', set=NAMES, out='other')
    assert 'Ada Byron' in str(other.summary['remarks'])
    for text in page, card(other):
        assert not any(secret in text for secret in ['Ada ', '.png', 'http', str(Path.cwd()), str(Path.home()) + '/'])


@pytest.mark.parametrize('changes', ['candidate=probe', 'candidate=deep,steps=8', 'steps=8'])
def test_the_default_learner_ends_as_the_command_does(folder, changes):
    options = {'arch': 'test_vit', 'size': 32, 'set': f'{changes},pretrained=false,precision=float32'}
    learn, run = default_learner(folder, 'stamp', **options), train(folder, 'stamp', out='run', **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        torch.testing.assert_close(learn.model.state_dict(), run.weights(), atol=1e-4, rtol=1e-4)
        assert learn.validate(2)[1] == pytest.approx(run.summary['test_acc']['stamp'])


def test_an_old_run_reads_jpegs_as_it_was_trained_to(folder):
    for path in list(folder.rglob('*.png')):
        Image.open(path).resize((101, 101)).save(path.with_suffix('.jpg'))
        path.unlink()
    run = tiny(folder)
    exact, config = [each.confidence for each in load_model(run).predict(folder)], run.config
    del config['preprocessing']['exact_jpeg']
    run.write('config.json', config | {'format': 3})
    assert [each.confidence for each in load_model(run).predict(folder)] != exact
    assert tiny(folder).config['format'] == 3 and list(evaluate(run, folder)['domains']) == ['stamp']
