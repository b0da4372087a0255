"""Sweeps and deployments lose no file, mix no two versions, and leave no process behind."""
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import tiny
from filelock import FileLock, Timeout
from PIL import Image

from dfp_nb import cli
from dfp_nb.core import UserError
from dfp_nb.deploy import deploy
from dfp_nb.predict import load_model
from dfp_nb.report import report
from dfp_nb.runs import Run
from dfp_nb.sweep import sweep
from dfp_nb.sweep.jobs import recorded, run_job

SMALL = {'arch': 'small_cnn', 'size': 16, 'bs': 4, 'steps': 2}
ONE = {'methods': 'erm', 'trials': 1, 'test_domain': 'stamp', **SMALL}
FLAGS = [f'--{name}={value}' for name, value in SMALL.items()]
PLAIN = 'from fastai.callback.core import Callback\n'


@pytest.fixture
def between_jobs(monkeypatch):
    "Run the jobs in this process, and after each call the functions in the returned list."
    actions = []

    def run_here(folder, names, *_):
        failed = []
        for name in names:
            failed += [name] * (run_job(folder, name) == 'failed')
            for action in actions:
                action()
        return failed

    monkeypatch.setattr('dfp_nb.sweep.workers.run_here', run_here)
    return actions


@pytest.fixture
def two_sites(folder):
    for site in 'chalk', 'neon':
        shutil.rmtree(folder / site)
    return folder


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob('*')}


def repaint(folder):
    Image.new('RGB', (8, 8), 'red').save(min(folder.glob('ink/0/*')))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize('command, options', [(sweep, ONE), (deploy, SMALL)])
def test_an_out_among_other_things_is_refused_and_nothing_changes(folder, between_jobs, command, options):
    folder.rename('pixels')
    Path('jobs').mkdir()
    Path('jobs/monday.json').write_text('{"data": "mine"}')
    tiny('pixels', steps=1, method='erm')
    sweep('pixels', out='first', **ONE)
    for name in 'pixels', 'run', 'first':
        Path(f'link-{name}').symlink_to(name)
    before = tree()
    for out in ('.', 'jobs', 'pixels', 'pixels/ink/new', 'link-pixels/new', 'run', 'run/new', 'link-run/new/deep',
                'first/runs/new', 'link-first/pixels', 'jobs/monday.json'):
        with pytest.raises(UserError, match='--out'):
            command('pixels', out=out, **options)
        assert tree() == before, out


def test_a_sweep_removes_its_own_pixels_and_no_others(folder, between_jobs):
    sweep(folder, out='sweep', **ONE)
    shutil.copytree(folder / 'ink/0', 'sweep/pixels')
    np.save('sweep/pixels/0123456789abcdef.npy', np.arange(3))
    theirs = set(Path('sweep/pixels').iterdir())
    sweep(folder, out='sweep', **ONE | {'trials': 2})
    assert set(Path('sweep/pixels').iterdir()) == theirs


def test_a_sweep_of_an_earlier_release_is_known_by_its_jobs(folder, between_jobs):
    [job] = sweep(folder, out='sweep', **ONE)
    Path('sweep/.dfp_nb-sweep').unlink()
    file = Path(f'sweep/jobs/{job.name}.json')
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != 'code'}))
    assert sweep(folder, out='sweep', **ONE) == [job]
    assert Path(f'sweep/logs/{job.name}.log').read_text().count('Training') == 1


@pytest.mark.parametrize('command, options', [(sweep, ONE), (deploy, SMALL)])
def test_a_refusal_after_the_images_are_read_leaves_nothing(two_sites, command, options):
    shutil.rmtree(two_sites / 'ink/1')
    shutil.rmtree(two_sites / 'ink/2')
    before = tree()
    with pytest.raises(UserError, match='two classes'):
        command(two_sites, out='new/out', **options)
    assert tree() == before


def test_data_that_changes_during_a_sweep_is_not_mixed(two_sites, between_jobs, capsys):
    options = ONE | {'test_domain': None, 'out': 'sweep'}
    between_jobs.append(lambda: repaint(two_sites))
    with pytest.raises(UserError, match='1 of 2 jobs failed'):
        sweep(two_sites, **options)
    assert 'The data changed' in capsys.readouterr().err
    between_jobs.clear()
    jobs = sweep(two_sites, **options)
    assert len({Run(Path('sweep/runs') / job.name).config['fingerprint'] for job in jobs}) == 1
    text = report('sweep')
    assert 'reported apart' in text and 'failed' not in text and not Path('sweep/pixels').exists()


def test_an_unfinished_deployment_does_not_look_finished(two_sites, between_jobs, capsys):
    image = min(two_sites.glob('ink/0/*'))
    original = image.read_bytes()
    between_jobs.append(lambda: repaint(two_sites))
    with pytest.raises(UserError, match='1 of 2 jobs failed'):
        deploy(two_sites, out='model', **SMALL)
    assert 'Undo the change, or start again with a new --out' in capsys.readouterr().err
    assert not Run('model').has('summary.json') and not Run('model').has('estimate.json')
    with pytest.raises(UserError):
        load_model('model')
    between_jobs.clear()
    with pytest.raises(UserError, match='images or labels differ'):
        deploy(two_sites, out='model', **SMALL)
    assert deploy(two_sites, out='other', **SMALL)[0].has('summary.json')
    image.write_bytes(original)
    run, _ = deploy(two_sites, out='model', **SMALL)
    assert {Run(path).config['fingerprint'] for path in Path('model/held-out/runs').iterdir()} == {
        run.config['fingerprint']}


def test_a_method_that_changes_during_a_sweep_is_not_mixed(two_sites, between_jobs, capsys):
    file, options = Path('edited.py'), ONE | {'methods': 'edited:Mine', 'test_domain': None, 'out': 'sweep'}
    file.write_text(f'{PLAIN}class Mine(Callback): pass\n')

    def edit():
        file.write_text(f'{PLAIN}class Mine(Callback): order = 1\n')
        sys.modules.pop('edited', None)  # as in a new worker

    between_jobs.append(edit)
    with pytest.raises(UserError, match='1 of 2 jobs failed'):
        sweep(two_sites, **options)
    assert 'The code of edited:Mine changed' in capsys.readouterr().err
    old = {job.name for job in recorded(Path('sweep'))}
    between_jobs.clear()
    jobs = sweep(two_sites, **options)
    assert not old & {job.name for job in jobs} and len(list(recorded(Path('sweep')))) == 3


def test_two_methods_with_one_class_name_keep_their_own_settings(folder, between_jobs):
    for module, setting in ('first', 'width'), ('second', 'depth'):
        Path(f'{module}_twin.py').write_text(
            f'{PLAIN}class Twin(Callback):\n    def __init__(self, {setting}: int = 1): pass\n')
    jobs = sweep(folder, **ONE | {'methods': 'first_twin:Twin,second_twin:Twin'}, set='twin.width=2',
                 grid='twin.depth=[3,4]', out='sweep')
    assert [Run(Path('sweep/runs') / job.name).config['methods']['twin'] for job in jobs] == [
        {'width': 2}, {'depth': 3}, {'depth': 4}]
    assert len({row['method'] for row in json.loads(report('sweep', format='json'))}) == 2


def test_two_sites_need_no_options(two_sites, between_jobs, capsys):
    cli.deploy([str(two_sites), *FLAGS, '--out=model'])
    printed, run = capsys.readouterr(), Run('model')
    assert 'new site' in printed.out.strip().splitlines()[0]
    assert run.config['method'] == run.estimate['method'] == 'erm' and list(run.estimate['domains']) == ['ink', 'stamp']
    assert [job.method for job in sweep(two_sites, trials=1, **SMALL)] == ['erm', 'erm']


@pytest.mark.parametrize('options', [{'method': 'dfp'}, {'set': 'dfp.eps=0.1'}, {'method': 'coral'}])
def test_a_named_method_is_not_swapped(two_sites, options):
    with pytest.raises(UserError, match='Use --method erm without the settings of'):
        deploy(two_sites, **SMALL | options)
    assert not Path('runs').exists()


def test_one_site_is_sent_to_a_command_that_takes_it(two_sites):
    shutil.rmtree(two_sites / 'ink')
    for command in sweep, deploy:
        with pytest.raises(UserError, match='use dfp-train'):
            command(two_sites, **SMALL)
    assert tiny(two_sites, test_domain=None, steps=1).has('summary.json')


@pytest.mark.parametrize('options, message', [({'per_device': 0}, 'per-device'), ({'per_device': 10 ** 6}, 'at most'),
                                              ({'set': 'colour=false,jitter=0.3'}, 'no effect')])
def test_a_deployment_is_refused_before_training(folder, options, message):
    with pytest.raises(UserError, match=message):
        deploy(folder, **SMALL | options)
    assert not Path('runs').exists()


def is_free(lock):
    with suppress(Timeout), FileLock(lock, blocking=False):
        return True
    return False


@pytest.mark.parametrize('name, ending', [('dfp-sweep', signal.SIGTERM), ('dfp-sweep', signal.SIGKILL),
                                          ('dfp-deploy', signal.SIGHUP)])
def test_no_job_outlives_its_command_and_stray_files_hide_no_library(two_sites, name, ending):
    for library in 'random', 'timm', 'queue', 'dfp_nb':
        Path(f'{library}.py').write_text('raise SystemExit("imported from the current folder")')
    Path('endless.py').write_text(f'import os, time\n{PLAIN}class Waits(Callback):\n    def after_step(self):\n'
                                  '        open("started", "w").close()\n        time.sleep(600)\n')
    command = [Path(sys.executable).with_name(name), two_sites, '--method=endless:Waits', '--set=workers=1', *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True,  # also under nohup:
                          preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        try:
            wait_until(lambda: Path('started').exists() or process.poll() is not None)
            assert process.poll() is None
            process.send_signal(ending)
            assert process.wait(60) != 0
            wait_until(lambda: all(map(is_free, Path('runs').rglob('jobs/*.lock'))))
            assert not list(Path('runs').rglob('summary.json')) + list(Path('runs').rglob('*.failed'))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_closed_pipe_does_not_cut_a_sweep_short(two_sites):
    command = [Path(sys.executable).with_name('dfp-sweep'), two_sites, '--trials=1', *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and len(list(Path('runs/sweep/runs').glob('*/summary.json'))) == 2
