"""The commands, as a person meets them."""
import csv
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import command, tiny
from PIL import Image

from dfp_nb import cli
from dfp_nb.callbacks import METHODS
from dfp_nb.datasets import locate
from dfp_nb.runs import Run


def test_the_demo_generalises_and_its_model_predicts():
    trained = command('dfp-train')
    assert trained.returncode == 0, trained.stderr
    [run] = map(Run, Path('runs').iterdir())
    score = run.summary['test_acc']['stamp']
    assert score >= 0.6 and f'{score:.1%}' in trained.stdout and str(run.path) in trained.stdout
    assert 'step' in trained.stderr

    rows = list(csv.DictReader(command('dfp-predict', run.path, locate('digits') / 'stamp').stdout.splitlines()))
    assert list(rows[0]) == ['path', 'label', 'confidence']
    assert sum(Path(row['path']).parent.name == row['label'] for row in rows) / len(rows) == pytest.approx(score)


@pytest.mark.parametrize('arguments, message', [
    ('nowhere', 'no folder or table'),
    ('--test-domain stmp', "Did you mean 'stamp'"),
    ('--test-domain chalk,ink,neon,stamp', 'at least one'),
    ('--test-domain chalk,ink,neon', '--method erm'),
    ('--method dpf', 'Unknown method'),
    ('--method nowhere:Class', 'Cannot load method'),
    ('--recipe fast', 'Unknown recipe'),
    ('--arch resnet19', 'Unknown arch'),
    ('--steps 0', '1 or more'),
    ('--steps many', 'invalid int'),
    ('--step 5', 'unrecognized'),
    ('--seed -1', '0 or more'),
    ('--steps 5 --set steps=6', 'twice'),
    ('--set dfp.epsilon=1', "Did you mean 'dfp.eps'"),
    ('--set dfp.alpha=2', 'at most 1'),
    ('--set dfp.sites=layer9', 'No site matches'),
    ('--set device=abacus', 'no device'),
    ('--method erm --set dfp.eps=1', '--method dfp'),
])
def test_a_mistake_gets_a_short_message_and_leaves_nothing(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        cli.train([*arguments.split(), '--out', 'run'])
    lines = capsys.readouterr().err.splitlines()
    assert stop.value.code and len(lines) <= 2 and message in '\n'.join(lines)
    assert not Path('run').exists()


def test_a_callback_from_the_current_folder(folder):
    Path('mine.py').write_text('from fastai.callback.core import Callback\n'
                               'class Frozen(Callback):\n'
                               '    def after_loss(self): self.learn.loss_grad = 0 * self.loss_grad\n')
    run = tiny(folder, method='mine:Frozen')
    assert len({result['val_loss'] for result in run.results}) == 1


def test_predict_answers_for_the_good_files_and_names_the_bad(folder, capsys):
    for domain in folder.iterdir():
        for label in list(domain.iterdir()):
            label.rename(domain / f'=SUM({label.name},"a")')
    run = tiny(folder)
    (folder / 'ink/broken.png').touch()
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli.predict([str(run.path), str(folder / 'ink')])
    printed = capsys.readouterr()
    rows = list(csv.DictReader(printed.out.splitlines()))
    assert stop.value.code == 1 and 'broken.png' in printed.err
    assert len(rows) == 18 and all(row['label'].startswith("'=SUM(") for row in rows)


def test_help_does_not_import_torch():
    subprocess.run([sys.executable, '-c', 'import sys, dfp_nb.cli; assert "torch" not in sys.modules'], check=True)


def test_inspect_lists_every_problem_at_once(folder, capsys):
    first, second = sorted(folder.glob('ink/0/*'))[:2]
    (folder / 'ink/1/cut.png').write_bytes(first.read_bytes()[:100])
    (folder / 'ink/stray.png').write_bytes(first.read_bytes())
    (folder / 'neon/0/copy.png').write_bytes(first.read_bytes())
    (folder / 'neon/1/clash.png').write_bytes(second.read_bytes())
    (folder / 'chalk/2').rename(folder / 'chalk/Two')
    (folder / 'stamp/2').rename(folder / 'stamp/two')
    with pytest.raises(SystemExit) as stop:
        cli.inspect([str(folder), '--sheet', 'sheet.png'])
    printed = capsys.readouterr().out
    for part in 'cut.png', 'stray.png', 'neon/0/copy.png', 'clash.png', "'Two' and 'two'", 'chalk has no image of: 2':
        assert part in printed
    assert stop.value.code == 1 and printed.splitlines()[6].split() == ['(total)', '18', '18', '20', '18']
    assert Image.open('sheet.png').size == (600, 420)


def test_the_benchmark_has_a_row_for_every_method_and_command(folder, capsys):
    cli.benchmark([str(folder), '--quick', '--parts', 'methods,commands'])
    rows = [line.split('|')[1].strip() for line in capsys.readouterr().out.splitlines() if line.startswith('|')]
    assert {*METHODS, 'dfp-train', 'dfp-export'} <= set(rows)
