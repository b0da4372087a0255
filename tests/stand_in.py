"""A stand-in for a CUDA GPU: CPU tensors that say they are on it. It refuses mixed devices, and counts the waits."""
import traceback
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device('cuda:0'), torch.device('cpu')
READS = {'_local_scalar_dense', 'nonzero', 'masked_select', '_unique2', 'unique_dim', 'equal', 'bincount', 'allclose'}


def tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.layout == torch.strided]


class Card:
    "Which memory is on the GPU or pinned, and where the program has waited for the GPU."

    def __init__(self):
        self.marks, self.waits, self.free = weakref.WeakKeyDictionary(), [], False

    def place(self, tensor):
        with torch._C.DisableTorchFunction():
            return self.marks.get(tensor.untyped_storage())

    def holds(self, tensor):
        return self.place(tensor) == 'gpu'

    def mark(self, values, place='gpu'):
        with torch._C.DisableTorchFunction():
            self.marks.update({tensor.untyped_storage(): place for tensor in tensors(values)})
        return values

    def wait(self, reason):
        ours = [frame for frame in traceback.extract_stack() if 'dfp_nb' in frame.filename][-1:]
        self.waits.append((reason, *(f'{frame.name}: {frame.line}' for frame in ours)))

    def move(self, tensor, to_gpu, non_blocking=False):
        if self.holds(tensor) == to_gpu:
            return tensor
        if not (to_gpu and non_blocking and self.place(tensor) == 'pinned'):
            self.wait('copy')
        return self.mark(tensor.clone(), 'gpu' if to_gpu else None)


class Placing(TorchFunctionMode):
    "Answers for the device of a tensor, and carries out moves."

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, arguments=(), options=None):
        card, name, options = self.card, getattr(function, '__name__', ''), dict(options or {})
        first = arguments[0] if arguments and isinstance(arguments[0], torch.Tensor) else None
        if name == '_parse_to':
            pass
        elif name == '__get__' and (asked := function.__self__.__name__) in ('device', 'is_cuda', 'is_cpu'):
            if card.holds(first):
                return {'device': GPU, 'is_cuda': True, 'is_cpu': False}[asked]
        elif name in ('cpu', 'cuda'):
            return card.move(first, name == 'cuda')
        elif name == 'pin_memory':
            return card.mark(first.clone(), 'pinned')
        elif name == 'to':
            return self.to(first, *arguments[1:], **options)
        elif name in ('tolist', 'numpy', '__array__') and card.holds(first):
            assert name == 'tolist', 'NumPy cannot read a tensor on the GPU'
            card.wait(name)
        elif options.get('device') is not None and (kind := torch.device(options['device']).type) != 'meta':
            made = function(*arguments, **options | {'device': CPU})
            if name in ('tensor', 'as_tensor'):
                return card.move(made, kind == 'cuda')
            return card.mark(made, 'gpu' if kind == 'cuda' else None)
        elif name == 'new_tensor' and card.holds(first):
            return card.move(torch.tensor(arguments[1], dtype=first.dtype), True)
        elif name == 'quantile' and card.holds(first):  # which makes tensors of its own, out of our sight
            card.free = True
            with ExitStack() as afterwards:
                afterwards.callback(setattr, card, 'free', False)
                return card.mark(function(*arguments, **options))
        return function(*arguments, **options)

    def to(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], torch.Tensor):
            device = GPU if self.card.holds(arguments[0]) else CPU
        tensor = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return tensor if device is None else self.card.move(tensor, device.type == 'cuda', non_blocking)


class Computing(TorchDispatchMode):
    "Puts the results of the GPU's tensors on the GPU."

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        card, name, inputs = self.card, operation.overloadpacket.__name__, tensors((arguments, options))
        with torch._C.DisableTorchFunction():
            result = operation(*arguments, **options or {})
            if card.free or not any(map(card.holds, inputs)):
                return result
            strays = [each for each in inputs if not card.holds(each) and each.ndim and each.numel()]
            indexing = name in ('index', 'index_put', 'index_put_', '_index_put_impl_') and card.holds(inputs[0])
            assert not strays or indexing or name == 'copy_', f'{name} mixes devices'
            assert name == 'copy_' or not name.endswith('_') or card.holds(inputs[0]), f'{name} writes to the CPU'
            masked = indexing and any(each.dtype == torch.bool for each in tensors(arguments[1]))
            if name in READS or masked or strays:
                card.wait(name)
        return result if name == 'copy_' else card.mark(result)


@contextmanager
def stand_in_gpu(capability=(7, 5), bfloat16=False):
    "Inside the block, torch has one CUDA GPU. Its arithmetic is the CPU's, and autocast does nothing."
    card, generator, autocast = Card(), torch.Generator, torch.autocast
    answers = {'is_available': True, 'device_count': 1, 'current_device': 0, 'get_device_capability': capability,
               'is_bf16_supported': bfloat16, 'get_rng_state': None, 'set_rng_state': None, 'manual_seed_all': None,
               'is_current_stream_capturing': False}

    class Generator(generator):
        def __new__(cls, device='cpu'):
            return generator()

    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch('torch.accelerator.current_accelerator', lambda **_: None))
        stack.enter_context(patch('torch.Generator', Generator))
        stack.enter_context(patch('torch.autocast', lambda *_, **__: autocast('cpu', enabled=False)))
        stack.enter_context(Placing(card))
        stack.enter_context(Computing(card))
        yield card
