"""The manual: its commands and examples run, its links lead somewhere, and its reference is whole."""
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from dfp_nb import cli
from dfp_nb.runs import Run

ROOT = Path(__file__).parent.parent
NBS, README = ROOT / 'nbs', ROOT / 'README.md'
PAGES = sorted([*NBS.glob('*.ipynb'), *NBS.glob('[!.]*/*.ipynb')])
PUBLIC = ['data', 'datasets', 'splits', 'augment', 'models', 'callbacks', 'similarity', 'shift', 'explain',
          'experiments', 'sweep', 'report', 'predict', 'evaluation', 'deploy', 'export', 'inspection', 'benchmark',
          'learner', 'tables', 'threshold', 'adapt', 'card']
SMALL = {'arch': 'small_cnn', 'size': '16', 'bs': '2', 'steps': '2'}


def name(page):
    return page.relative_to(NBS).with_suffix('').as_posix()


def cells(page):
    return json.loads(page.read_bytes())['cells']


def text(page):
    "The Markdown of `page`, written or generated."
    if page.suffix == '.md':
        return page.read_text(encoding='utf-8')
    written = [cell['source'] for cell in cells(page) if cell['cell_type'] == 'markdown']
    shown = [output.get('data', {}).get('text/markdown') for cell in cells(page) for output in cell.get('outputs', [])]
    return '\n'.join(map(''.join, filter(None, written + shown)))


def blocks(page, language):
    return re.findall(rf'``` ?{language}\n(.*?)```', text(page), re.DOTALL)


def commands(page):
    lines = '\n'.join(blocks(page, 'sh')).replace('\\\n', '').splitlines()
    return [line for line in lines if line.startswith('dfp-')]


def words(line):
    "The command's name, its arguments, and the file that its output goes to."
    line, _, target = line.partition(' > ')
    command, *arguments = shlex.split(line.removeprefix('dfp-'), comments=True)
    return command, arguments, target.partition('#')[0].strip()


def smaller(command, arguments):
    "Options that shrink a command's work. They come last, so they override the page's own, in the same form."
    sizes = SMALL if command in ('train', 'deploy', 'sweep') else {}
    if sizes and re.search(r'freeze_bn|frozen=0\.', ' '.join(arguments)):  # which need BatchNorm, or blocks
        sizes = sizes | {'arch': 'test_resnet', 'size': '32', 'set': 'pretrained=false'}
    options = [['--set', f'{key}={value}'] if re.search(rf'[ ,]{key}=', ' '.join(arguments)) else [f'--{key}', value]
               for key, value in sizes.items()]
    return sum(options, ['--trials', '1', '--hparams', '1'] if command == 'sweep' else [])


@pytest.fixture
def their_files(folder):
    "The data that the pages speak of."
    for root, names in {'photos': ['camera_a', 'camera_b', 'camera_c'], 'PACS': ['cartoon', 'photo', 'sketch']}.items():
        for domain, style in zip(names, ['chalk', 'ink', 'neon'], strict=True):
            shutil.copytree(folder / style, f'{root}/{domain}')
    shutil.copytree('PACS', 'DATA_DIR/PACS')
    shutil.copytree(folder / 'stamp', 'new_photos')
    for style, places in {'chalk': 'blood/a', 'ink': 'blood/b', 'neon': 'blood/c', 'stamp': 'fifth later'}.items():
        for place, (label, cell) in product(places.split(), enumerate(['eosinophil', 'lymphocyte', 'monocyte'])):
            shutil.copytree(folder / style / str(label), f'{place}/{cell}')
    sites = {'chalk': 'north', 'ink': 'south', 'neon': 'east', 'stamp': 'fifth'}
    table = pd.DataFrame({'path': path, 'label': path.parent.name, 'hospital': sites[path.parent.parent.name],
                          'patient': f'p{number // 2}'} for number, path in enumerate(sorted(folder.rglob('*.png'))))
    table[table.hospital != 'fifth'].to_csv('scans.csv', index=False)
    table[table.hospital == 'fifth'].to_csv('fifth-hospital.csv', index=False)


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    "Stand-ins for SLURM's programs: `sbatch` keeps the script that it is given. test_slurm.py uses a real SLURM."
    programs = {'sbatch': f'cp "${{@: -1}}" {tmp_path}/submitted.sh; echo Submitted batch job 7',
                'srun': 'while [[ $1 != *python* || $1 == *.out || $1 == *.err ]]; do shift; done; exec "$@"',
                'squeue': '', 'sacct': '', 'scontrol': ''}
    (tmp_path / 'bin').mkdir()
    for program, script in programs.items():
        (tmp_path / 'bin' / program).write_text(f'#!/bin/bash\n{script}\n')
        (tmp_path / 'bin' / program).chmod(0o755)
    monkeypatch.setenv('PATH', f'{tmp_path / "bin"}{os.pathsep}{os.environ["PATH"]}')
    return tmp_path / 'submitted.sh'


def run_first_task(script, arguments):
    "Check that the submitted `script` asks for what `--slurm` said, and run its first job as a node would."
    for option in arguments[arguments.index('--slurm') + 1].split(','):
        assert f'#SBATCH --{option.replace("_", "-")}' in script.read_text()
    node = {'SLURM_JOB_ID': '7', 'SLURM_ARRAY_JOB_ID': '7', 'SLURM_ARRAY_TASK_ID': '0'}
    subprocess.run(['bash', script], env=os.environ | node, check=True)
    assert len(list(Path(arguments[arguments.index('--out') + 1]).glob('runs/*/summary.json'))) == 1


@pytest.mark.parametrize('page', [page for page in NBS.glob('how_to/*.ipynb') if commands(page)], ids=name)
def test_the_commands_of_a_guide_run(page, their_files, scheduler):
    "A command that trains is first planned exactly as written, and then run small, with its real workers."
    for cell in cells(page):
        if cell['source'] and cell['source'][0].startswith('%%writefile'):
            Path(cell['source'][0].split()[1]).write_text(''.join(cell['source'][1:]))
    for command, arguments, target in map(words, commands(page)):
        if smaller(command, arguments):
            cli.sweep([*arguments, '--dry-run'])
        with open(target or 'output', 'w') as output, redirect_stdout(output):
            getattr(cli, command)([*arguments, *smaller(command, arguments)])
        assert not target or Path(target).stat().st_size
        if '--slurm' in arguments:
            run_first_task(scheduler, arguments)


def test_the_commands_of_the_readme_run_in_a_shell(their_files):
    environment = os.environ | {'PATH': f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}'}
    for line in commands(README):
        command, arguments, target = words(line)
        program, _, rest = line.partition(' #')[0].partition(' > ')
        small = f'{program} {shlex.join(smaller(command, arguments))}' + (f' > {rest}' if rest else '')
        subprocess.run(['bash', '-c', small], env=environment, check=True)
        assert not target or Path(target).stat().st_size
    assert Run('runs/pacs').summary['test_acc'].keys() == {'sketch'} and len(pd.read_csv('labels.csv')) == 18


def test_the_python_example_of_the_readme_runs_as_written(their_files):
    try:
        hf_hub_download('timm/resnet18.tv_in1k', 'model.safetensors')
    except LocalEntryNotFoundError:
        pytest.skip('needs the pretrained ResNet-18, which is neither cached nor reachable')
    names = {}
    exec('\n'.join(blocks(README, 'python')), names)
    learn = names['learn']
    assert len(learn.recorder.values) == 3 and learn.recorder.losses and all(map(torch.isfinite, learn.recorder.losses))
    assert learn.predict(min(Path('PACS/sketch').rglob('*.png')))[0] in {'0', '1', '2'}


def test_the_make_targets_that_the_pages_name_exist():
    targets = re.findall(r'^([\w-]+):', (ROOT / 'Makefile').read_text(), re.MULTILINE)
    named = re.findall(r'(?:`|^)make ([\w -]+)', text(README) + text(ROOT / 'CONTRIBUTING.md'), re.MULTILINE)
    assert {'test', 'demo'} <= set(' '.join(named).split()) <= set(targets)


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in [*PAGES, *ROOT.glob('*.md')]
             for link in re.findall(r'\]\(([\w./-]+\.\w+)[#)]', text(page))]
    assert len(links) > 50 and not {(page.name, link) for page, link in links if not (page.parent / link).is_file()}


def test_every_link_into_the_reference_finds_its_entry():
    anchors = re.findall(r'\{#([\w.]+)\}', text(NBS / 'reference/api.ipynb'))
    wanted = {anchor for page in PAGES for anchor in re.findall(r'(?:api\.ipynb#|\(#(?=\w+\.))([\w.]+)\)', text(page))}
    assert wanted and wanted <= set(anchors)


def sidebar_pages(entry):
    "The pages that an entry of the sidebar lists, with its patterns expanded."
    if isinstance(entry, str):
        return sorted(NBS.glob(entry))
    if isinstance(entry, list):
        return [page for each in entry for page in sidebar_pages(each)]
    if 'auto' in entry:
        folder, left_out = re.fullmatch(r'(\w+)/!\((.*)\)\.ipynb', entry['auto']).groups()
        return [page for page in sidebar_pages(f'{folder}/*.ipynb') if page.stem not in left_out.split('|')]
    if short_cut := re.fullmatch(r'/(\w+)/(\w+)\.html#.*', entry.get('href', '')):
        assert sidebar_pages('{}/[0-9][0-9]_{}.ipynb'.format(*short_cut.groups())), entry
        return []
    return sidebar_pages(entry.get('href') or entry.get('contents', []))


def test_every_page_is_in_the_sidebar_once():
    assert sorted(sidebar_pages(yaml.safe_load((ROOT / '_quarto.yml').read_text())['website']['sidebar'])) == PAGES


@pytest.mark.parametrize('page', PAGES, ids=name)
def test_outputs_hold_no_debris(page):
    for output in (output for cell in cells(page) for output in cell.get('outputs', [])):
        assert output['output_type'] != 'error' and output.get('name') != 'stderr'
        shown = [output.get('text'), *(value for kind, value in output.get('data', {}).items() if 'text' in kind)]
        assert not re.search(r'/(tmp|home|root|work|Users)/|Warning|<progress|it/s|\r| at 0x',
                             '\n'.join(map(''.join, filter(None, shown))))


@pytest.mark.parametrize('module', PUBLIC)
def test_the_reference_has_every_public_name_with_its_arguments(module):
    "If this fails, run `make reference`."
    entries = dict(re.findall(r'\{#([\w.]+)\}\n(.*?)(?=^#|\Z)', text(NBS / 'reference/api.ipynb'), re.DOTALL | re.M))
    source = import_module(f'dfp_nb.{module}')
    for key in source.__all__:
        symbol, entry = getattr(source, key), entries[f'{module}.{key}']
        if inspect.isfunction(symbol) or inspect.isclass(symbol):
            assert symbol.__doc__ and symbol.__doc__.strip().splitlines()[0] in entry, key
            if getattr(symbol.__init__ if inspect.isclass(symbol) else symbol, '__module__', '').startswith('dfp_nb'):
                arguments = {each.name for each in inspect.signature(symbol).parameters.values()
                             if each.kind != each.VAR_KEYWORD}
                assert arguments - {'self'} <= set(re.findall(r'\w+', entry)), key


@pytest.mark.parametrize('command', cli.__all__)
def test_the_reference_has_every_option_with_its_help(command, capsys, monkeypatch):
    "If this fails, run `make reference`."
    monkeypatch.setenv('COLUMNS', '100')
    with pytest.raises(SystemExit):
        getattr(cli, command)(['--help'])
    printed = capsys.readouterr().out
    page = text(NBS / 'reference/commands.ipynb').partition(f'## dfp-{command}\n')[2].partition('\n## ')[0]
    assert set(re.findall(r'--[\w-]+', printed)) == set(re.findall(r'--[\w-]+', page))
    assert not re.findall(r'^  (--\S+|[A-Z]+)(?: \S+)?(?: +\(default: .*\))?\n(?! {8})', printed, re.MULTILINE)
