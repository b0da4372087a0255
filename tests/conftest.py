import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.vision.all import SGD, Callback, DataLoaders, Learner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dfp_nb.datasets import locate
from dfp_nb.experiments import train

os.environ['CUDA_VISIBLE_DEVICES'] = ''  # the tests compare bits, so they and their commands run on the CPU
FIXTURES = Path(__file__).parent / 'fixtures'
TINY = {'arch': 'small_cnn', 'size': 16, 'bs': 4, 'steps': 6, 'eval_every': 2, 'test_domain': 'stamp'}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.mps, 'is_available', lambda: False)
    torch.manual_seed(0)
    yield
    for name in [file.stem for file in tmp_path.glob('*.py')]:  # a user's methods, whose names other tests reuse
        if Path(getattr(sys.modules.get(name), '__file__', None) or '').parent == tmp_path:
            del sys.modules[name]


@pytest.fixture
def folder(tmp_path):
    "Four domains of three digits, six images of each."
    for domain in locate('digits').iterdir():
        for label in '012':
            (tmp_path / 'data' / domain.name / label).mkdir(parents=True)
            for path in sorted((domain / label).iterdir())[:6]:
                shutil.copy(path, tmp_path / 'data' / domain.name / label)
    return tmp_path / 'data'


def tiny(data, out='run', **options):
    return train(data, out=out, **TINY | options)


def weights(run):
    return (run.path / 'model.safetensors').read_bytes()


def contents(run):
    return {path.name: path.read_bytes() for path in run.path.glob('[!.]*') if path.is_file()}


def fail_at_write(monkeypatch, number):
    "Fill the disk at the `number`th write from now."
    real, calls = os.fsync, []

    def fsync(descriptor):
        calls.append(1)
        if len(calls) == number:
            raise OSError(28, 'No space left on device')
        real(descriptor)

    monkeypatch.setattr(os, 'fsync', fsync)


def flags(options):
    return [f'--{name.replace("_", "-")}={value}' for name, value in options.items()]


def command(name, *arguments):
    return subprocess.run([Path(sys.executable).with_name(name), *map(str, arguments)], capture_output=True, text=True)


def batch(count=6, shape=(3, 32, 32), classes=4, domains=3):
    return torch.rand(count, *shape), torch.arange(count) % classes, torch.arange(count) * domains // count


def plain_learner(model, tensors, *callbacks, bs=None, kind=Learner, **options):
    "A quiet learner over plain PyTorch loaders, with plain SGD and no validation."
    loader = DataLoader(TensorDataset(*tensors), bs or len(tensors[0]))
    dls = DataLoaders(loader, [], device=torch.device('cpu'))
    dls.n_inp = 1
    learn = kind(dls, model, cbs=list(callbacks), **{'loss_func': nn.CrossEntropyLoss(), 'opt_func': SGD} | options)
    return quiet(learn)


def quiet(learn):
    learn.logger = lambda *_: None
    return learn.remove_cbs([callback for callback in learn.cbs if callback.name == 'progress'])


def on(event, action, order=0):
    "A callback that calls `action(learner)` at `event` of each training batch."
    callback = Callback(**{event: lambda self: action(self.learn)})
    callback.order, callback.run_valid, callback.plain_mean = order, False, True
    return callback


def assert_same_weights(first, second, tolerance=1e-5):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=tolerance)
