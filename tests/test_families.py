"""One small model of each kind that timm has, through training, prediction and export."""
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from conftest import tiny
from PIL import Image

from dfp_nb import export as exporting
from dfp_nb.adapt import adapt
from dfp_nb.core import UserError
from dfp_nb.experiments import train
from dfp_nb.predict import load_model

FAMILIES = {  # most are cut down; each is given to the product as a local-dir model
    'a BatchNorm CNN': ('test_resnet', {}),
    'a LayerNorm CNN': ('test_convnext', {}),
    'a convolutional head': ('dla46_c', {}),
    'a transformer of fixed size': ('test_vit', {'depth': 1}),
    'two heads': ('deit_tiny_distilled_patch16_224', {'depth': 1}),
    'two heads inside one': ('repvit_m0_9', {'depth': [1, 1, 1, 1]}),
    'windows': ('swinv2_tiny_window8_256', {'depths': [1, 1], 'num_heads': [1, 2], 'embed_dim': 16}),
    'a mixer': ('mixer_s32_224', {}),
}


def local(name, arguments):
    sized = {'img_size': 64} if name.startswith('mixer') else {}  # its weights fit no other size
    model = timm.create_model(name, **arguments, **sized)
    for weight in model.parameters():  # as training would
        weight.data += 1e-3
    timm.models._hub.save_for_hf(model, 'hub', model_args=arguments)
    return 'local-dir:hub'


def exported(file, paths):
    session = onnxruntime.InferenceSession(file, providers=['CPUExecutionProvider'])
    return [session.run(None, {'images': np.asarray(Image.open(path).convert('RGB'))[None]})[0][0] for path in paths]


@pytest.mark.parametrize('family', FAMILIES)
def test_a_family_trains_predicts_adapts_and_exports(folder, family):
    run = tiny(folder, method='dfp', arch=local(*FAMILIES[family]), size=64, bs=1, steps=2)
    model, paths = load_model(run), sorted(folder.glob('stamp/*/*'))[::6]
    ours = [row for _, row in model.probabilities(paths)]
    plain = timm.create_model(run.config['model']['arch'], **run.config['model']['arguments']).eval()
    plain.load_state_dict(run.weights())
    torch.testing.assert_close(plain(x := torch.rand(2, 3, 64, 64)), model.network(x), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(exported(exporting.export(run), paths), ours, atol=1e-4)
    assert adapt(run, folder / 'stamp').finished


@pytest.mark.parametrize('family', ['a convolutional head', 'two heads', 'two heads inside one'])
def test_the_probe_solves_any_head(folder, family):
    run = train(folder, [], arch=local(*FAMILIES[family]), size=64, set='candidate=probe,penalty=0.01', out='run')
    right = [path.split('/')[-2] == label for path, label, _ in load_model(run).predict(folder)]
    assert np.mean(right) > 0.9


def test_a_size_that_a_model_cannot_take_is_named(folder):
    with pytest.raises(UserError, match='ry --size 224'):
        tiny(folder, arch='twins_pcpvt_small', size=112, set='pretrained=false')


def test_a_large_model_is_exported_in_two_files(folder, monkeypatch):
    monkeypatch.setattr(exporting, 'MOST_BYTES', 1000)
    run, paths = tiny(folder), sorted(folder.glob('stamp/0/*'))
    file = exporting.export(run, 'model.onnx')
    assert exporting.export(run, 'model.onnx') == file
    assert sorted(each.name for each in file.parent.iterdir()) == ['data', 'model.onnx', 'model.onnx.data', 'run']
    ours = [row for _, row in load_model(run).probabilities(paths)]
    np.testing.assert_allclose(exported(file, paths), ours, atol=1e-4)


def test_export_agrees_from_the_image_file_on(folder):
    run, rng = tiny(folder, steps=30, eval_every=30, set='precision=bfloat16'), np.random.default_rng(0)
    for name, shape in {'a.jpg': (227, 227), 'b.jpg': (601, 799), 'c.png': (9, 300), 'd.jpg': (1801, 2401)}.items():
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(name)
    large = Image.open('d.jpg')
    large.resize((16, 16), Image.Resampling.BILINEAR, large.draft(None, (32, 32))[1]).save('d.png')
    ours = [row for _, row in load_model(run).probabilities(['a.jpg', 'b.jpg', 'c.png', 'd.jpg'])]
    np.testing.assert_allclose(exported(exporting.export(run), ['a.jpg', 'b.jpg', 'c.png', 'd.png']), ours, atol=1e-4)
