"""Callbacks given as objects, and a method's own search space."""
from pathlib import Path

import pytest
from conftest import TINY, fail_at_write, tiny, weights
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.callback.tracker import EarlyStoppingCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dfp_nb.callbacks import CORALCallback
from dfp_nb.core import UserError
from dfp_nb.sweep import sweep


def logged(folder, name):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)}


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('changes', ['', 'average=swad'])
def test_tensorboard_logs_each_evaluation_and_changes_nothing(folder, changes):
    run = tiny(folder, method='dfp', steps=5, set=changes, cbs=[TensorBoardCallback('board')])
    assert logged('board', 'accuracy') == pytest.approx({each['step']: each['val_acc'] for each in run.results})
    assert list(logged('board', 'train_loss')) == [1, 2, 3, 4, 5]
    assert weights(run) == weights(tiny(folder, 'unwatched', method='dfp', steps=5, set=changes))


def test_a_tracker_can_stop_a_run(folder):
    run = tiny(folder, cbs=[EarlyStoppingCallback(min_delta=100)])
    assert run.finished and [result['step'] for result in run.results] == [2, 4]


def test_a_method_as_an_object_is_the_named_method_and_resumes(folder, monkeypatch):
    named = tiny(folder, 'named', method='coral', set='coral.weight=3.0')
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, method=None, cbs=[CORALCallback(3.0)])
    run = tiny(folder, method=None, cbs=[CORALCallback(3.0)])
    assert (run.config['method'], weights(run)) == ('coral', weights(named))
    with pytest.raises(UserError, match='coral.weight was 3.0, now 4'):
        tiny(folder, method=None, cbs=[CORALCallback(4)])


def test_each_job_of_a_sweep_gets_its_own_logger(folder):
    jobs = sweep(folder, 'erm,coral', 1, out='sweep', **TINY,
                 cbs=lambda logs: [TensorBoardCallback(logs, False, False)])
    assert [list(logged(f'sweep/logs/{job.name}', 'valid_loss')) for job in jobs] == [[2, 4, 6]] * 2
    with pytest.raises(UserError, match='module:Class'):
        sweep(folder, cbs=[CORALCallback()])


@pytest.mark.parametrize('space, works', [("{'weight': between(2, 3)}", True), ("{'other': between(2, 3)}", False),
                                          ("staticmethod(lambda settings: {'weight': between(2, 3)})", True),
                                          ("{'weight': [2, 3]}", False)])
def test_a_users_method_brings_its_search_space(folder, monkeypatch, space, works):
    monkeypatch.syspath_prepend(Path.cwd())
    Path('searched.py').write_text('from dfp_nb.callbacks import SDCallback, between\n'
                                   f'class Own(SDCallback): space = {space}\n')
    if not works:
        with pytest.raises(UserError, match='The space of searched:Own'):
            sweep(folder, 'searched:Own', dry_run=True)
        return
    jobs = sweep(folder, 'searched:Own', 1, hparams=3, dry_run=True, **TINY)
    assert [2 < job.changes.get('own.weight', 0) < 3 for job in jobs] == [False, True, True]
