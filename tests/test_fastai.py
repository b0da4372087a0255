"""What a fastai user does with a Learner must keep working."""
from functools import partial

import matplotlib.pyplot as plt
import pytest
import torch
from conftest import on, quiet
from fastai.vision.all import (
    Adam,
    ClassificationInterpretation,
    GradientAccumulation,
    GradientClip,
    ImageDataLoaders,
    Learner,
    OptimWrapper,
    PILImage,
    accuracy,
    get_image_files,
    load_learner,
    parent_label,
    vision_learner,
)

from dfp_nb.callbacks import DFPCallback
from dfp_nb.data import domain_dls, with_domains
from dfp_nb.models import create_model

plt.switch_backend('agg')


@pytest.fixture(params=['domain_dls', 'with_domains'])
def dls(request, folder):
    if request.param == 'domain_dls':
        return domain_dls(folder, 'stamp', size=32, bs=4)
    own = ImageDataLoaders.from_path_func('.', get_image_files(folder), parent_label, bs=12, seed=0, num_workers=0)
    return with_domains(own, lambda path: path.parent.parent.name)


def small_learner(dls, *callbacks, **options):
    return quiet(Learner(dls, create_model('small_cnn', 3, 32), metrics=accuracy, cbs=list(callbacks), **options))


def test_fine_tune_and_everything_after(dls, folder):
    dfp = DFPCallback()
    learn = quiet(vision_learner(dls, 'resnet10t', pretrained=False, metrics=accuracy, cbs=dfp))
    learn.fine_tune(1)
    assert dfp.head.weight.shape == (len(dls.domains), 512) and (dfp.noise_ratio > dfp.eps / 2).sum() >= 8

    probabilities, targets = learn.get_preds()
    assert learn.validate()[1] == pytest.approx(accuracy(probabilities, targets).item())
    assert learn.get_preds(0)[1].tolist() == [int(y) for _, y in dls.train_ds]
    learn.show_results(max_n=2)
    learn.show_results(0, max_n=2)
    dls.show_batch(max_n=2)
    interpretation = ClassificationInterpretation.from_learner(learn)
    interpretation.plot_top_losses(2)
    assert list(interpretation.vocab) == ['0', '1', '2'] and interpretation.confusion_matrix().sum() == len(targets)

    path = next(folder.glob('stamp/0/*'))
    label, _, expected = learn.predict(path)
    assert label in '012'
    for item in str(path), PILImage.create(path):
        torch.testing.assert_close(learn.predict(item)[2], expected)
    learn.load(learn.save('saved').stem)
    learn.export('learner.pkl')
    with pytest.warns(UserWarning, match='pickle'):
        loaded = load_learner('learner.pkl')
    torch.testing.assert_close(loaded.predict(path)[2], expected)
    assert loaded.dfp.head is None and dfp.head is not None
    assert path.parents[2].name.encode() + b'/chalk' not in (learn.path / 'learner.pkl').read_bytes()
    plt.close('all')


def test_the_loaders_train_without_a_method(dls):
    learn = small_learner(dls)
    learn.fit(1)
    assert learn.recorder.values[0][0] > 0


def test_lr_find_leaves_the_model_and_the_head(dls):
    learn = small_learner(dls, DFPCallback())
    learn.fit(1)
    before = [parameter.clone() for parameter in (*learn.model.parameters(), *learn.dfp.head.parameters())]
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    torch.testing.assert_close([*learn.model.parameters(), *learn.dfp.head.parameters()], before)


@pytest.mark.filterwarnings('ignore:.*CUDA.*')
@pytest.mark.parametrize('opt_func', [Adam, partial(OptimWrapper, opt=torch.optim.Adam)])
def test_mixed_precision_accumulation_and_clipping(dls, opt_func):
    heads = []
    spy = on('after_step', lambda learn: heads.append(learn.dfp.head.weight.clone()))
    learn = small_learner(dls, DFPCallback(), GradientAccumulation(24), GradientClip(), spy, opt_func=opt_func)
    learn.to_fp16().fit_one_cycle(2)
    assert len(heads) == len(dls.train) and not torch.equal(heads[0], heads[-1])
    assert len(learn.opt.state_dict()['state']) == len(list(learn.model.parameters()))


@pytest.mark.parametrize('event', ['before_batch', 'after_loss', 'before_step', 'first pass', 'second pass'])
def test_nothing_is_left_after_an_interrupted_fit(folder, event):
    learn, calls = small_learner(domain_dls(folder, 'stamp', size=32, bs=4), DFPCallback(eps=5)), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == {'first pass': 2, 'second pass': 3}.get(event, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        if 'pass' in event:
            with learn.model[3].register_forward_hook(interrupt):
                learn.fit(1)
        else:
            learn.fit(1, cbs=on(event, interrupt, order=50))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in learn.model.modules())
    learn.export('learner.pkl')
    learn.fit(1)
    assert learn.dfp.noise_ratio.min() > 1
