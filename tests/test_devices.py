"""What differs on a CUDA GPU, a Mac, Windows and a cluster, as far as a CPU can show it."""
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import TINY, fail_at_write, flags, tiny, weights
from PIL import Image
from stand_in import GPU, stand_in_gpu
from torchvision.transforms.v2 import functional as vision

from dfp_nb import augment, cli
from dfp_nb.adapt import adapt
from dfp_nb.callbacks import METHODS
from dfp_nb.core import UserError
from dfp_nb.evaluation import evaluate
from dfp_nb.inputs.images import decode
from dfp_nb.inputs.pixels import Pixels, SharedPixels
from dfp_nb.models import ranks
from dfp_nb.models.devices import autocast, pick_device, pick_precision
from dfp_nb.predict import load_model
from dfp_nb.runs.checkpoints import Checkpoints

WAITS = {'erdg': 29, 'mixup': 3, 'andmask': 4, 'iga': 4, 'mldg': 4, 'fish': 4}  # in a step; the others have none
EVERY_CHANGE = 'rotate=true,zoom=2,stain=1,blur=1,jitter=0.3,test_views=true'


def waits_in_steps(folder, card, method, **options):
    counts, after_batch = [], Checkpoints.after_batch

    def counting(self):
        after_batch(self)
        counts.append(len(card.waits))

    with patch.object(Checkpoints, 'after_batch', counting):
        run = tiny(folder, method=method, bs=2, steps=5, eval_every=5, **options)
    assert run.config['hardware']['device'] == 'cuda'
    return run, card.waits[counts[1]:counts[3]]


def test_the_stand_in_notices_mixed_devices_and_waits():
    with stand_in_gpu() as card:
        x = torch.ones(3, device='cuda')
        assert (x + 1).device == GPU and not card.waits
        assert float(x.sum()) == 3 and x[x > 0].tolist() and torch.ones(2).to(GPU).cpu().is_cpu
        assert [reason for reason, *_ in card.waits] == ['_local_scalar_dense', 'index', 'tolist', 'copy', 'copy']
        with pytest.raises(AssertionError, match='mixes devices'):
            x + torch.ones(3)


@pytest.mark.parametrize('method', METHODS)
def test_each_method_mixes_no_devices_and_waits_a_counted_number_of_times(folder, method):
    with stand_in_gpu(bfloat16=True) as card:
        _, waits = waits_in_steps(folder, card, method)
    assert len(waits) == 2 * WAITS.get(method, 0), waits


def test_no_augmentation_waits():
    with stand_in_gpu() as card:
        changes = augment.Augmentation(rotate=True, zoom=2, stain=1, blur=0.5, jitter=0.3)
        assert changes(torch.rand(200, 3, 8, 8, device='cuda'), np.random.default_rng(0)).is_cuda and not card.waits
    x = torch.rand(2, 3, 9, 9) / 2
    torch.testing.assert_close([augment._smooth(x), augment._stretch(x)],
                               [vision.adjust_sharpness(x, 0), vision.autocontrast(x)])


@pytest.mark.parametrize('changes', [EVERY_CHANGE, 'candidate=probe,frozen=0.5'])
def test_a_model_is_trained_and_used_on_the_gpu(folder, changes):
    options = {'arch': 'test_resnet', 'size': 32, 'set': f'pretrained=false,freeze_bn=true,{changes}'}
    with stand_in_gpu() as card:
        run, _ = waits_in_steps(folder, card, 'dfp', **options)
        on_gpu = [row for _, row in load_model(run).probabilities(folder / 'stamp')]
        assert evaluate(adapt(run, folder / 'stamp'), folder / 'stamp')['seen']
    assert run.config['hardware']['precision'] == 'float16'
    np.testing.assert_allclose(on_gpu, [row for _, row in load_model(run, 'cpu').probabilities(folder / 'stamp')],
                               atol=1e-4)


def test_the_gpu_does_not_wait_for_decoding(folder):
    threads, read = set(), Pixels.__getitem__

    def watched(self, rows):
        threads.add(threading.current_thread())
        return read(self, rows)

    with stand_in_gpu(), patch.object(Pixels, '__getitem__', watched):
        tiny(folder, method='erm')
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize('capability, native, precision', [((9, 0), True, 'bfloat16'), ((7, 5), False, 'float16'),
                                                           ((6, 1), False, 'float32')])
def test_each_card_gets_its_precision(capability, native, precision):
    with stand_in_gpu(capability, native):
        assert pick_precision('auto', pick_device()) == precision


def test_float32_is_not_tf32():
    with stand_in_gpu(), autocast('float32', GPU):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == 'ieee'
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize('method', ['erm', 'dfp', 'ldat', 'dann', 'andmask', 'fish'])
def test_float16_trains_as_float32_does(folder, method):
    narrow, wide = (tiny(folder, precision, method=method, set=f'precision={precision}').results
                    for precision in ('float16', 'float32'))
    assert narrow != wide
    assert [each['train_loss'] for each in narrow] == pytest.approx([each['train_loss'] for each in wide], abs=0.03)


def test_float16_resumes_exactly(folder, monkeypatch):
    whole = tiny(folder, 'whole', set='precision=float16')
    fail_at_write(monkeypatch, 5)
    with pytest.raises(OSError, match='No space'):
        tiny(folder, set='precision=float16')
    assert weights(tiny(folder, set='precision=float16')) == weights(whole)


@pytest.mark.parametrize('error, mend', [
    ('CUDA error: no kernel image is available for execution on the device', 'Install a build of torch'),
    ('CUDA error: CUDA-capable device(s) is/are busy or unavailable', 'CUDA_VISIBLE_DEVICES'),
    ('CUDA out of memory. Tried to allocate 2.00 GiB', 'device=cpu')])
@pytest.mark.parametrize('where', ['torch.ones', 'torch.nn.functional.cross_entropy'])
def test_a_failing_gpu_gets_a_message_with_the_mend(folder, capsys, error, mend, where):
    failure = RuntimeError(f'{error}\nSearch for `cudaError` for more information.')
    with stand_in_gpu(), patch(where, side_effect=failure), pytest.raises(SystemExit):
        cli.train([str(folder), '--out=run', *flags(TINY)])
    message = capsys.readouterr().err.partition('dfp-train: ')[2]
    assert mend in message and len(message.splitlines()) <= 2


def test_a_mac_gets_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, 'is_available', lambda: True)
    with patch('torch.ones', return_value=torch.ones(1)) as ones:
        pick_device()
    assert ones.call_args.kwargs == {'device': 'mps'} and pick_precision('auto', torch.device('mps')) == 'float32'


def test_a_mac_pads_with_the_border_without_that_mode():
    class OnMac(torch.Tensor):
        is_mps = True

    x, matrices = torch.rand(8, 3, 9, 13), augment._spins(8, 3, True, np.random.default_rng(0))
    with patch.object(augment.F, 'grid_sample', wraps=augment.F.grid_sample) as sample:
        ours = augment._warp(x.as_subclass(OnMac), matrices).as_subclass(torch.Tensor)
    assert sample.call_args.kwargs.get('padding_mode') != 'border'
    torch.testing.assert_close(ours, augment._warp(x, matrices))


def test_a_failed_rank_does_not_wait_for_the_others(monkeypatch):
    monkeypatch.setenv('TORCHELASTIC_RUN_ID', '1')
    with (patch.object(ranks.distributed, 'init_process_group'),
          patch.object(ranks.distributed, 'destroy_process_group') as destroy):
        with pytest.raises(UserError), ranks.joined():
            raise UserError('failed')
        assert not destroy.called
        with ranks.joined():
            pass
        assert destroy.called


@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
def test_no_mapped_file_is_renamed(folder, monkeypatch):
    "Windows refuses that."
    rename, renamed = Path.replace, []

    def strict(self, target):
        renamed.append(self.name in Path('/proc/self/maps').read_text())
        return rename(self, target)

    monkeypatch.setattr(Path, 'replace', strict)
    SharedPixels([str(path) for path in folder.rglob('*.png')], 16, 1, Path('pixels')).survey()
    tiny(folder)
    assert len(renamed) > 5 and not any(renamed)


def test_prediction_imports_neither_fastai_nor_the_compiler_and_leaves_the_compiler_usable(folder):
    run = tiny(folder, arch='test_vit', size=32, steps=1, set='pretrained=false')
    program = f"""
import sys, dfp_nb.cli
dfp_nb.cli.predict([{str(run.path)!r}, {str(folder / 'stamp' / '0')!r}])
assert not {{'fastai', 'sklearn', 'torch._dynamo', 'torch._dynamo.utils'}} & sys.modules.keys()
import torch
assert torch.compile(torch.sin, backend='eager')(torch.zeros(1)) == 0
assert sys.modules['torchvision.ops.roi_align'].is_compile_supported('cpu')"""
    done = subprocess.run([sys.executable, '-c', program], capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 7, done.stderr


def test_a_reduced_jpeg_keeps_its_box():
    "2,401 is not a multiple of 8, so the reduced picture has a column that the true one lacks."
    stripes = np.tile(127 + 100 * np.sin(np.arange(2401) / 25), (1801, 1)).astype(np.uint8)
    Image.fromarray(stripes).save('large.jpg', quality=95)
    whole = np.array(Image.open('large.jpg').convert('RGB').resize((112, 112), Image.Resampling.BILINEAR), int)
    exact, rough = (np.abs(decode('large.jpg', 112, rough=rough) - whole).max() for rough in (False, True))
    assert exact <= 3 < rough
