"""Selection and tables, on records in DomainBed's format whose answers are known."""
import csv
import itertools
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from conftest import tiny

from dfp_nb.core import UserError
from dfp_nb.report import FORMATS, report

SHARED = Path(__file__).parents[2] / 'shared/data/domainbed-sweep'


def write_run(tests, config, accuracy, method='ERM', trial=0, steps=(0, 1), dataset='Toy'):
    "`accuracy(step, domain, part)` is what the run scored."
    args = {'algorithm': method, 'dataset': dataset, 'test_envs': tests, 'hparams_seed': config, 'trial_seed': trial,
            'steps': 2, 'holdout_fraction': 0.2}
    folder = Path('sweep') / str(len(list(Path('sweep').glob('*'))))
    folder.mkdir(parents=True)
    lines = [{'args': args, 'hparams': {'lr': config}, 'step': step} | {
        f'env{domain}_{part}_acc': accuracy(step, domain, part) for domain in range(3) for part in ('in', 'out')}
        for step in steps]
    (folder / 'results.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in lines))


def test_each_rule_picks_its_own():
    for config in range(3):
        def main(step, domain, part, config=config):
            if domain:
                return 0.9 if (config, step) == (0, 0) else 0.5
            return {(1, 1): 0.8, (2, 0): 0.99}.get((config, step), 0.1) if part == 'out' else (config
                                                                                               + 1) / 10 + step / 100

        write_run([0], config, main)
        for other in 1, 2:
            write_run([0, other], config,
                      lambda step, domain, _, config=config: float(domain > 0 and (config, step) == (2, 0)))
    found = {rule: json.loads(report('sweep', rule, 'json'))[0] for rule in ('train', 'oracle', 'loo')}
    assert [row['mean'] for row in found.values()] == pytest.approx([10, 21, 30])
    assert found['train']['mean_if_picked_on_test'] == pytest.approx(30)
    assert found['loo']['chosen'] == [{'trial': 0, 'step': 0, 'out_of': 3, 'settings': {'hparams_seed': 2, 'lr': 2}}]
    assert 'Oracle' in report('sweep', 'oracle') and '±' not in report('sweep')
    assert len(json.loads(report('sweep', format='json', by='lr'))) == 3


def test_a_missing_run_is_explained_and_flatters_nobody():
    for method, trial, domain in itertools.product(['ERM', 'New'], range(3), range(2)):
        score = [0.9, 0.3][domain] + trial / 100 + (method == 'New') * (0.02 + trial / 1000)
        cut = (method, trial, domain) == ('New', 2, 1)
        write_run([domain], 0, lambda *_, score=score: score, method, trial, steps=[0] if cut else [0, 1])
    text = report('sweep')
    assert re.search(r'New .* 62\.[56] ± 0\.4 \| 2 to 3', text) and 'left out: it stopped at step 0' in text
    assert re.search(r'New +\| \+2\.[01] +\| \+1\.4 to \+2\.7 \| 2 +\| Better than ERM', text)


def test_names_stay_text(folder):
    name = '=<b>R&D_1 $x^$ \\end{a}|%'
    (folder / 'stamp').rename(folder / name)
    tiny(folder, test_domain=name)
    texts = {form: report('.', format=form) for form in FORMATS}

    tags, words, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), words.append
    page.feed(texts['html'])
    assert name in words and 'b' not in dict(tags)
    assert [attributes['src'][:10] for _, attributes in tags if 'src' in attributes] == ['data:image']
    assert next(csv.DictReader(texts['csv'].splitlines()))['domain'] == f"'{name}"
    assert json.loads(texts['json'])[0]['domain'] == name
    assert r'R\&D\_1 \$x\textasciicircum{}\$ \textbackslash{}end\{a\}\textbar{}\%' in texts['latex']
    assert r'=\<b\>R\&D_1 \$x^\$ \\end{a}\|%' in texts['md']


def test_an_empty_folder_is_explained(tmp_path):
    with pytest.raises(UserError, match='no finished run'):
        report(tmp_path)


@pytest.mark.skipif(not SHARED.exists(), reason='needs the test sweep of DomainBed')
@pytest.mark.parametrize('rule, means', [('train', [98.0, 64.2, 74.1, 77.1]), ('loo', [96.9, 64.4, 70.5, 76.7]),
                                         ('oracle', [96.9, 65.9, 71.6, 76.9])])
def test_domainbed_s_own_sweep(rule, means):
    rows = json.loads(report(SHARED, rule, 'json'))
    assert [(row['domain'], round(row['mean'], 1)) for row in rows] == list(zip('CLSV', means, strict=True))
