"""The commands, as a person meets them."""
import csv
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import TINY, command, tiny, weights
from PIL import Image

from dfp_nb import cli
from dfp_nb.callbacks import METHODS
from dfp_nb.cli.options import Parser
from dfp_nb.core import csv_line, replacing
from dfp_nb.datasets import locate
from dfp_nb.runs import Run

SMALL = [word for name, value in TINY.items() for word in (f'--{name.replace("_", "-")}', str(value))]
COMMANDS = ['train', 'predict', 'sweep', 'report', 'inspect', 'deploy', 'evaluate', 'export', 'benchmark', 'cache',
            'threshold', 'adapt', 'card']
ODD = ['a\rb', 'a\nb', 'a\r\nb', 'end\r', 'a,b', 'a"b', '"a', 'a;b', 'a\tb', ' a ', 'a\x85b', 'a\u2028b', 'a\\', '#猫']


def start(name, *arguments, **streams):
    return subprocess.Popen([Path(sys.executable).with_name(name), *arguments], **streams)


def status(function, *arguments):
    try:
        function([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.fixture
def unread():
    "A pipe whose reader has left."
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, 'w') as pipe:
        yield pipe


def failing(error, event='after_batch'):
    "A method that raises `error` after the first checkpoint, for as long as the file `fail` exists."
    name = f'failing_{abs(hash((error, event, Path.cwd())))}'
    Path('fail').touch()
    Path(f'{name}.py').write_text('import os, signal, torch\nfrom fastai.callback.core import Callback\n'
                                  f'class Fail(Callback):\n    def {event}(self):\n'
                                  '        if os.path.exists("fail") and os.path.exists("run/results.jsonl"):\n'
                                  f'            {error}\n')
    return ['--method', f'{name}:Fail']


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
    ('--test-domain chalk,ink,neon --method dfp', '--method erm'),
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
    ('--set dfp.sites=layer9', 'No point matches'),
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


def test_help_and_mistakes_in_the_options_need_no_heavy_import():
    program = f"""
import sys, contextlib, dfp_nb.cli
for name in {COMMANDS}:
    for option in '--help', '--nonsense':
        with contextlib.suppress(SystemExit):
            getattr(dfp_nb.cli, name)([option])
assert not {{'torch', 'numpy', 'pandas'}} & set(sys.modules)"""
    printed = subprocess.run([sys.executable, '-c', program], check=True, capture_output=True, text=True)
    assert printed.stdout.count('usage: dfp-') == len(printed.stderr.splitlines()) == len(COMMANDS)


TRAINING = '--recipe --arch --size --bs --steps --eval-every --seed --group --select-by --set --out DATA'


@pytest.mark.parametrize('name, options', {
    'train': f'{TRAINING} --test-domain --method',
    'deploy': f'{TRAINING} --method --per-device',
    'sweep': f'{TRAINING} --methods --method --trials --hparams --grid --test-domain --selection --single-source '
             '--preset --per-device --slurm --dry-run',
    'predict': 'RUN PATH --probabilities --device', 'evaluate': 'RUN DATA --group --set --format',
    'report': 'DIR --selection --format --by --data', 'inspect': 'DATA --sheet --shift --set', 'export': 'RUN --out',
    'benchmark': 'DATA --parts --quick'}.items())
def test_every_released_option_is_still_there(capsys, name, options):
    assert status(getattr(cli, name), '--help') == 0
    assert set(options.split()) <= set(capsys.readouterr().out.replace(',', ' ').split())


@pytest.mark.parametrize('words, expected', [
    ('', {}), ('--slurm', {'slurm': ''}), ('--slurm time=5 --dry-run', {'slurm': 'time=5', 'dry_run': True}),
    ('PACS --method dfp --steps 5 --seed 2', {'data': 'PACS', 'methods': 'dfp', 'steps': 5, 'seed': 2}),
    ('--grid a=[1,2] --grid b=[3] --set c=1 --set d=2', {'grid': 'a=[1,2],b=[3]', 'set': 'c=1,d=2'})])
def test_only_the_given_options_reach_the_function(words, expected):
    assert Parser('dfp-sweep', 'sweep.sweep').options(words.split()) == expected


def test_training_finishes_when_nobody_reads_it(folder, unread):
    assert start('dfp-train', folder, *SMALL, '--out', 'piped', stdout=unread, stderr=unread).wait() == 0
    assert weights(Run('piped')) == weights(tiny(folder))


@pytest.mark.parametrize('stream', ['unread', 'full', 'closed', 'terminal'])
def test_lost_progress_changes_neither_the_work_nor_the_results(folder, unread, monkeypatch, capsys, stream):
    with open('/dev/full', 'w') as full, monkeypatch.context() as patch:
        if stream == 'terminal':  # which has a progress bar
            patch.setattr('dfp_nb.cli.shell.Outlet.isatty', lambda _: True, raising=False)
        patch.setattr(sys, 'stderr', {'full': full, 'closed': None}.get(stream, unread))
        assert status(cli.train, folder, *SMALL, '--out', 'run') == 0
    printed = capsys.readouterr().out
    assert Run('run').has('summary.json') and 'Model: run' in printed and 'Training' not in printed


@pytest.mark.parametrize('name', ['train', 'predict', 'evaluate', 'report', 'inspect'])
def test_results_that_cannot_be_written_are_a_failure(folder, monkeypatch, capsys, name):
    tiny(folder)
    words = {'train': [folder, *SMALL, '--out', 'run'], 'report': ['run'], 'inspect': [folder]}
    with open('/dev/full', 'w') as full, monkeypatch.context() as patch:
        patch.setattr(sys, 'stdout', full)
        assert status(getattr(cli, name), *words.get(name, ['run', folder / 'stamp'])) == 1
    assert 'standard output: No space left' in capsys.readouterr().err.splitlines()[-1]


def test_predict_stops_quietly_when_its_reader_leaves(folder, unread):
    process = start('dfp-predict', tiny(folder).path, *[folder] * 20, stdout=unread, stderr=subprocess.PIPE)
    assert process.communicate()[1] == b'' and process.returncode == 141


def test_a_failure_keeps_its_status_when_nobody_reads(folder, unread, monkeypatch):
    (folder / 'ink/0/broken.png').touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, 'stdout', unread)
        assert status(cli.inspect, folder) == 1


@pytest.mark.parametrize('error, code, message', [
    ('signal.raise_signal(signal.SIGTERM)', 143, 'same command again to resume'),
    ('raise KeyboardInterrupt', 130, 'same command again to resume'),
    ('raise BrokenPipeError(32, "Broken pipe")', 1, 'Broken pipe'),
    ('bytearray(2 ** 60)', 1, 'Out of memory'),
    ('torch.empty(2 ** 58)', 1, 'Out of memory'),
    ('raise torch.OutOfMemoryError("CUDA out of memory.")', 1, 'Out of memory')])
def test_a_stopped_run_fails_briefly_and_its_advice_works(folder, capsys, error, code, message):
    words, handler = [folder, *SMALL, *failing(error), '--out', 'run'], signal.getsignal(signal.SIGTERM)
    assert status(cli.train, *words) == code and not Run('run').has('summary.json')
    assert message in capsys.readouterr().err.splitlines()[-1] and signal.getsignal(signal.SIGTERM) == handler
    Path('fail').unlink()
    if 'memory' in message:
        assert status(cli.train, *words, '--bs', 2, '--out', 'new') == 0
    assert status(cli.train, *words) == 0 and 'Resuming' in capsys.readouterr().err


def test_a_command_that_does_not_train_gives_no_advice_about_training(monkeypatch, capsys):
    monkeypatch.setattr('dfp_nb.predict.load_model', lambda **_: torch.empty(2 ** 58))
    assert status(cli.predict, 'run', 'images') == 1
    [line] = capsys.readouterr().err.splitlines()
    assert 'Out of memory' in line and '--' not in line


def test_a_bug_keeps_its_traceback(folder):
    with pytest.raises(ZeroDivisionError):
        cli.train([str(folder), *SMALL, *failing('1 / 0'), '--out', 'run'])


def test_any_cell_reads_back():
    text = ''.join(csv_line([cell, cell, 1]) + '\n' for cell in ODD)
    assert list(csv.reader(io.StringIO(text, newline=''))) == [[cell, cell, '1'] for cell in ODD]
    assert pd.read_csv(io.BytesIO(text.encode()), header=None).to_numpy().tolist() == [[cell, cell, 1] for cell in ODD]


def test_predictions_name_odd_files_and_labels_exactly(folder, monkeypatch):
    for domain in folder.iterdir():
        (domain / '0').rename(domain / 'ze\rro')
    run, image = tiny(folder), min(folder.glob('ink/1/*')).read_bytes()
    names = [f'{name}.png' for name in [*ODD, '=1+1', '\rfirst', '@home', os.fsdecode(b'caf\xe9')]]
    for name in names:
        Path(name).write_bytes(image)
    with open('labels.csv', 'w', encoding='ascii') as output, monkeypatch.context() as patch:
        patch.setattr(sys, 'stdout', output)
        cli.predict([str(run.path), *names, '--probabilities'])
    with open('labels.csv', newline='', encoding='utf-8', errors='surrogateescape') as file:
        header, *rows = csv.reader(file)
    table = pd.read_csv('labels.csv', dtype=object, encoding_errors='surrogateescape')
    assert header == list(table) == ['path', 'label', 'confidence', 'p_1', 'p_2', 'p_ze\rro']
    assert table.to_numpy().tolist() == rows and [Path(row[0]) for row in rows] == list(map(Path, names))
    assert not any(row[0].startswith(('=', '@', '\r')) for row in rows)


def test_writing_a_file_touches_no_other():
    theirs = [Path(name) for name in ('.model.onnx.partial', 'model.onnx.partial', 'model.onnx.tmp')]
    for path in theirs:
        path.write_text('mine')
    with replacing(Path('model.onnx')) as partial:
        partial.write_text('new')
    assert {path: path.read_text() for path in Path().iterdir()} == {**dict.fromkeys(theirs, 'mine'),
                                                                    Path('model.onnx'): 'new'}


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
    printed, notes = capsys.readouterr()
    for part in 'cut.png', 'stray.png', 'neon/0/copy.png', 'clash.png', 'chalk has no image of: 2':
        assert part in printed
    assert "'Two' as 'two'" in notes
    assert stop.value.code == 1 and printed.splitlines()[5].split() == ['(total)', '18', '18', '20', '18']
    assert Image.open('sheet.png').size == (500, 420)


def test_the_benchmark_has_a_row_for_every_method_and_command(folder, capsys):
    cli.benchmark([str(folder), '--quick', '--parts', 'methods,commands'])
    rows = [line.split('|')[1].strip() for line in capsys.readouterr().out.splitlines() if line.startswith('|')]
    assert {*METHODS, 'dfp-train', 'dfp-export'} <= set(rows)
