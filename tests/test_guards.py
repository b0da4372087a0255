"""Damaged runs, absurd settings and misplaced folders get a short message, whose advice works."""
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import FIXTURES, TINY, command, contents, fail_at_write, flags, tiny
from safetensors.torch import load_file, save_file

from dfp_nb import cli
from dfp_nb.core import UserError
from dfp_nb.evaluation import evaluate
from dfp_nb.experiments import describe, train
from dfp_nb.export import export
from dfp_nb.predict import load_model
from dfp_nb.runs import Run
from dfp_nb.runs.settings import split_changes

USERS = [load_model, export, lambda run: evaluate(run, 'data')]


def interrupted(folder, monkeypatch, write=5, **options):
    fail_at_write(monkeypatch, write)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, **options)
    return Run('run')


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize('damage', [flip_a_bit, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9]),
                                    lambda file: shutil.copy(tiny('data', 'other', seed=1).path / file.name, file)])
def test_damaged_weights_are_refused_and_both_mends_work(folder, damage):
    run = tiny(folder)
    copy = shutil.copy(run.path / 'model.safetensors', 'copy')
    damage(run.path / 'model.safetensors')
    for use in [*USERS, lambda _: tiny(folder)]:
        with pytest.raises(UserError, match='damaged.*Restore it from a copy, or train again with a new --out'):
            use(run)
    shutil.copy(copy, run.path / 'model.safetensors')
    assert evaluate(run, folder) == evaluate(tiny(folder, 'new'), folder)


@pytest.mark.parametrize('value', [float('nan'), float('inf'), 3e38])
def test_format_1_has_no_checksum_and_still_gives_no_nan(value):
    file = Path(shutil.copytree(FIXTURES / 'run-format-1', 'run')) / 'model.safetensors'
    save_file({name: torch.full_like(tensor, value) for name, tensor in load_file(file).items()}, file)
    for use in export, lambda run: list(load_model(run).predict(FIXTURES / 'digit.png')):
        with pytest.raises(UserError, match='not finite'):
            use('run')


def test_an_unfinished_run_is_refused_until_its_command_is_run_again(folder, monkeypatch):
    run = interrupted(folder, monkeypatch)
    assert run.has('model.safetensors')
    for use in USERS:
        with pytest.raises(UserError, match='has not finished.*run the command that started it again'):
            use(run)
    assert len(list(load_model(tiny(folder)).predict(folder / 'ink'))) == 18


@pytest.mark.parametrize('name', ['checkpoint.safetensors', 'model.safetensors'])
def test_damage_during_an_interruption_is_not_carried_on(folder, monkeypatch, name):
    run = interrupted(folder, monkeypatch, 7, set='lr=0')  # so that the first checkpoint stays the best
    flip_a_bit(run.path / name)
    with pytest.raises(UserError, match=f'{name} is damaged.*new --out'):
        tiny(folder, set='lr=0')
    assert not run.finished and tiny(folder, 'new', set='lr=0').finished


def test_json_without_its_content_gets_a_message(folder):
    run = tiny(folder)
    run.write('estimate.json', evaluate(run, folder))
    for name in 'config.json', 'summary.json', 'results.jsonl', 'seen.json', 'mistakes.json', 'estimate.json':
        file, good = run.path / name, (run.path / name).read_text()
        for text in '{}', 'null', '[1]', '"text"', '3', '{"format": 2}', good[:len(good) // 2 - 3], '[' * 100_000:
            file.write_text(text)
            with pytest.raises(UserError, match=f'{name} is damaged'):
                run.read(name)
        file.write_text(good)


def test_no_missing_or_null_entry_gives_a_traceback_or_another_answer(folder):
    def spoiled(value):
        for key in value if isinstance(value, dict) else []:
            yield {name: inner for name, inner in value.items() if name != key}
            yield from (value | {key: inner} for inner in [None, *spoiled(value[key])])

    run = tiny(folder, test_domain='neon,stamp,ink', method='erm')
    expected = list(load_model(run).predict(FIXTURES / 'digit.png'))
    for name in 'config.json', 'summary.json':
        good = run.read(name)
        for bad in spoiled(good):
            (run.path / name).write_text(json.dumps(bad))
            try:
                describe(run)
                found = list(load_model(run).predict(FIXTURES / 'digit.png'))
            except UserError as error:
                assert 'damaged' in error.message
            else:
                assert found == expected
        run.write(name, good)


@pytest.mark.parametrize('method, changes, named', [
    ('erm', 'colour=false,jitter=0.2,greyscale=0.5', 'jitter greyscale'),
    ('erm', 'colour=false,crop=false,trivial=true', 'trivial'),
    ('erm', 'arch=test_vit,pretrained=false,frozen=1,head_lr=0.01,lr=0.01', 'lr'),
    ('erm', 'freeze_bn=true,pretrained=true', 'freeze_bn pretrained'),
    ('erm', 'label_column=diagnosis,levels=0,4095', 'label_column levels'),
    ('erm', 'warmup=6,average=swad', 'warmup average'),
    ('irm', 'irm.weight=3', 'irm.weight'),
    ('vrex', 'vrex.anneal=7', 'vrex.anneal'),
    ('dfp', 'dfp.eps=0,dfp.p=1,dfp.scale=batch', 'dfp.p dfp.scale'),
    ('mat', 'mat.k=1,mat.weight_step=0.1', 'mat.weight_step'),
    ('ldat', 'ldat.eps=0,ldat.rank=2', 'ldat.rank'),
    ('dann', 'dann.depth=1,dann.width=8', 'dann.width'),
    ('mldg', 'mldg.meta_test=3', 'mldg.meta_test')])
def test_settings_without_effect_are_named_and_leaving_them_out_works(folder, method, changes, named):
    changes = {'arch': 'small_cnn'} | split_changes(changes)
    with pytest.raises(UserError, match='no effect') as refusal:
        tiny(folder, method=method, arch=None, set=changes)
    assert [name for name in changes if f' {name} (' in refusal.value.message] == named.split()
    assert not Path('run').exists()
    rest = {name: value for name, value in changes.items() if name not in named.split()}
    assert tiny(folder, method=method, arch=None, set=rest).finished


def test_switching_off_what_is_off_is_accepted_and_a_late_evaluation_is_named(folder, capsys):
    assert tiny(folder, eval_every=50, set='colour=false,jitter=0,freeze_bn=false,pretrained=false').finished
    assert 'eval_every is beyond the last step' in capsys.readouterr().err


ABSURD = '''
import resource
from dfp_nb.core import UserError
from dfp_nb.experiments import train

used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2 ** 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for changes in ('size=100000', 'bs=10000000', 'steps=1000000000000', 'size=2000,bs=4000', 'workers=100000',
                'cache_gb=1e300', 'mat.k=1000000000', 'mat.inner_steps=1000000000', 'mat.n_domains=1000000000'):
    try:
        train('no-such-data', method='mat', set=changes)
    except UserError as error:
        print(error)
'''


@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
def test_absurd_numbers_are_refused_before_the_data_is_read():
    done = subprocess.run([sys.executable, '-c', ABSURD], capture_output=True, text=True, check=True)
    assert ['limit' in line for line in done.stdout.splitlines()] == [True] * 9


def test_the_pixels_of_all_domains_in_a_step_are_limited(folder):
    with pytest.raises(UserError, match='pixels in a step. Lower --bs or --size'):
        tiny(folder, size=80, bs=4000)


def test_out_stays_apart_from_the_data_and_from_other_runs(folder, tmp_path):
    run = tiny(folder)
    Path('link').symlink_to(folder / 'ink')
    before = sorted(tmp_path.rglob('*'))
    for out in folder, folder / 'new', 'link/0/new', tmp_path, 'run/inner', 'run/a/b':
        with pytest.raises(UserError, match='Choose a (new folder|place)'):
            tiny(folder, out)
    assert sorted(tmp_path.rglob('*')) == before
    Path('config.json').write_text('{"format": 1, "of": "another program"}')
    assert contents(tiny(folder, 'beside')) == contents(run)


def test_the_default_folder_never_becomes_data(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert tiny('.', None).path == tiny('.', None).path and len(list(Path('runs').iterdir())) == 1


def test_export_replaces_only_its_own_file(folder):
    run, other = tiny(folder), tiny(folder, 'other', seed=1)
    Path('mine.onnx').write_bytes(b'my own model')
    for out, message in ('mine.onnx', 'did not write it'), (other.path / 'model.onnx', 'inside the run'):
        with pytest.raises(UserError, match=message):
            export(run, out)
    assert Path('mine.onnx').read_bytes() == b'my own model' and not other.has('model.onnx')
    assert export(run) == export(run) == run.path / 'model.onnx'


def test_one_source_domain_needs_no_options(folder):
    options = {'arch': 'small_cnn', 'size': 16, 'steps': 2}
    assert train(folder / 'ink', **options).config['method'] == 'erm'
    with pytest.raises(UserError, match='Use --method erm'):
        train(folder / 'ink', method='dfp', **options)
    with pytest.raises(UserError, match='no effect: dfp.eps'):
        train(folder / 'ink', set='dfp.eps=0.1', **options)
    assert train(folder / 'ink', method='erm', **options).finished


def test_a_method_file_that_changed_cannot_resume(folder, monkeypatch):
    Path('mine.py').write_text('from fastai.callback.core import Callback\n\n\nclass Mine(Callback):\n    order = 1\n')
    run = interrupted(folder, monkeypatch, method='mine:Mine')
    before = contents(run)
    Path('mine.py').write_text(Path('mine.py').read_text().replace('1', '2'))
    done = command('dfp-train', folder, '--method=mine:Mine', '--out=run', *flags(TINY))
    assert done.returncode == 1 and "the method's code differs" in done.stderr and contents(run) == before


def test_the_commands_take_the_options_that_their_messages_advise(folder, capsys):
    tiny(folder)
    (folder / 'stamp/0/junk.png').write_bytes(b'junk')
    with pytest.raises(SystemExit):
        cli.evaluate(['run', 'data/stamp'])
    assert '--set skip_unreadable=true' in capsys.readouterr().err
    cli.evaluate(['run', 'data/stamp', '--set', 'skip_unreadable=true'])
    assert '1 unreadable images were left out' in capsys.readouterr().out

    with pytest.raises(SystemExit):
        cli.predict(['run', 'data/stamp'])
    assert 'Mend or remove them' in capsys.readouterr().err
    (folder / 'stamp/0/junk.png').unlink()
    cli.predict(['run', 'data/stamp', '--prevalence', 'equal', '--set', 'levels=0,4095'])
    assert len(capsys.readouterr().out.splitlines()) == 19
