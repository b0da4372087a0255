"""The HTML page of one run."""
import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import fail_at_write, tiny

from dfp_nb.core import UserError
from dfp_nb.deploy import deploy
from dfp_nb.predict import load_model
from dfp_nb.report import FORMATS, report
from dfp_nb.report.run_page import confusion, worst_mistakes
from dfp_nb.runs import Run
from dfp_nb.sweep.jobs import run_job


@pytest.mark.parametrize('score_test', ['selected', 'last', 'every'])
def test_the_mistakes_are_those_of_the_saved_model(folder, score_test):
    run = tiny(folder, set={'score_test': score_test})
    predictions = list(load_model(run).predict(folder / 'stamp'))
    wrong = {each.path: each for each in predictions if Path(each.path).parent.name != each.label}
    worst = worst_mistakes(run, ['stamp'])
    assert worst.confidence.tolist() == pytest.approx(sorted(each.confidence for each in wrong.values())[::-1][:12])
    assert [wrong[str(folder / path)].label for path in worst.path] == worst.guess.tolist()
    for domain, own in (run.summary['val_metrics'] | run.summary['test_metrics']).items():
        assert np.trace(confusion(run, [domain])) == pytest.approx(own['accuracy'] * own['images'])


def test_names_stay_text_and_no_local_path_is_shown(folder, tmp_path):
    (folder / 'ink').rename(folder / '<b>$x^$')
    for domain in folder.iterdir():
        (domain / '0').rename(domain / '"><script>')
    page = report(tiny(folder, method='dfp').path, format='html')
    assert '<script>' not in page and '&gt;&lt;script&gt;' in page and '&lt;b&gt;$x^$' in page
    assert str(tmp_path) not in page
    assert all(title in page for title in ('by domain', 'by class', 'curves', 'Confusion', 'Worst', 'Noise'))


def test_moved_data_is_named_and_can_be_given(folder):
    run = tiny(folder)
    whole = report(run.path, format='html')
    shutil.move(folder, 'elsewhere')
    assert 'Give their folder with --data' in report(run.path, format='html')
    assert report(run.path, format='html', data='elsewhere') == whole
    with pytest.raises(UserError, match='Check --data'):
        report(run.path, format='html', data='nowhere')


def first_words(page):
    return re.search('<p>(.*?)</p>', page)[1]


def test_the_unseen_domain_leads_and_validation_is_labelled(folder):
    run = tiny(folder)
    page = report(run.path, format='html')
    assert first_words(page).startswith(f'Expect about {run.summary["test_acc"]["stamp"]:.1%} accuracy')
    assert page.index('<td>stamp') < page.index('do not predict a new site') < page.index('<td>chalk')


def test_a_run_with_no_estimate_says_so_and_its_advice_gives_one(folder, monkeypatch):
    monkeypatch.setattr('dfp_nb.sweep.workers.run_here',
                        lambda out, names, *_: [job for job in names if run_job(out, job) != 'done'])
    shutil.rmtree(folder / 'neon')
    shutil.rmtree(folder / 'ink')
    options = {'method': 'erm', 'arch': 'small_cnn', 'size': 16, 'bs': 4, 'steps': 2}
    page = report(tiny(folder, test_domain=None, **options).path, format='html')
    assert re.match('There is no estimate.*run dfp-deploy', first_words(page))
    assert 'Confusion matrix: source validation' in page and '(unseen)' not in page and 'Noise' not in page
    with pytest.raises(UserError, match='no estimate.*run dfp-deploy'):
        report('run')

    run, estimate = deploy(folder, out='deployed', **options)
    (run.path / 'estimate.json').unlink()
    assert 'the same dfp-deploy command' in first_words(report(run.path, format='html'))
    deploy(folder, out='deployed', **options)
    shutil.rmtree(run.path / 'held-out')
    texts = {form: report(run.path, format=form) for form in FORMATS}
    for form in 'md', 'latex', 'html':
        assert re.search(r'Expect about ([\d.]+)', texts[form])[1] == f'{100 * estimate["mean"]["accuracy"]:.1f}'
    assert first_words(texts['html']).startswith('Expect') and texts['md'].startswith('## Estimate for a new site')
    for rows in json.loads(texts['json']), list(csv.DictReader(texts['csv'].splitlines())):
        assert {row['domain']: float(row['mean']) for row in rows} == {
            site: 100 * own['accuracy'] for site, own in estimate['domains'].items()}
        assert float(rows[0]['new_site_worst']) == 100 * estimate['worst']['accuracy']


def test_damaged_files_get_a_message(folder):
    run = tiny(folder)
    for name in 'config.json', 'summary.json', 'results.jsonl', 'mistakes.json', 'estimate.json':
        for number, content in enumerate(['{}', 'null', '[]', '{"root": "", "domains": {"stamp": null}}']):
            copy = shutil.copytree(run.path, Path(f'{name}{number}'))
            (copy / name).write_text(content)
            with pytest.raises(UserError):
                report(copy, format='html')


def test_an_unfinished_run_shows_its_curves(folder, monkeypatch):
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError):
        tiny(folder)
    page = report('run', format='html')
    assert 'has not finished' in page and 'Learning curves' in page
    assert 'the same dfp-train command' in first_words(page)
    tiny(folder)
    assert first_words(report('run', format='html')).startswith('Expect')


def test_a_deployment_that_has_only_begun_shows_no_partial_estimate():
    released = Path(__file__).parent / 'fixtures' / 'run-format-1'
    shutil.copytree(released, 'begun/held-out/runs/first')
    Run('begun').write('config.json', Run(released).config | {'test_domains': []})
    assert 'the same dfp-deploy command' in first_words(report('begun', format='html'))
    with pytest.raises(UserError, match='the same dfp-deploy command'):
        report('begun')


def test_a_folder_without_its_mistakes():
    run = Run(Path(__file__).parent / 'fixtures' / 'run-format-1')
    assert not run.has('mistakes.json')
    assert 'Accuracy by class' in report(run.path, format='html')
