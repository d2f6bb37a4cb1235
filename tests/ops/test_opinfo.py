"""PyTorch's own samples and error inputs."""

import pytest
import torch
from records import BY_NAME, Sample, check
from support import FEW, thinned

NAMES = {name: name for name, record in BY_NAME.items() if record.function and record.in_torch}
NAMES |= {"pdist": "nn.functional.pdist", "index": "__getitem__"}


@pytest.fixture(scope="module")
def op_db():
    # The import freezes the flags of torch.backends, which this context undoes.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def _call(given, record):
    """An OpInfo sample as operands and one of our samples."""
    count = len(record.samples[0].shapes)
    arguments = [given.input, *given.args]
    return arguments[:count], Sample([], *arguments[count:], **given.kwargs)


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, op_db, rig):
    record, infos = BY_NAME[name], [info for info in op_db if info.name == NAMES[name]]
    calls = [_call(each, record) for info in infos for each in info.sample_inputs(rig.device, torch.float64, True)]
    full = [call for call in calls if all(x.numel() > 1 for x in call[0])]
    # torch's own pdist backward crashes the process on an input with no rows.
    degenerate = [call for call in calls if any(x.numel() <= 1 for x in call[0]) and name != "pdist"]
    worked = False
    for operands, sample in thinned(degenerate, 1) + full[:: len(full) // 40 + 1]:
        # Some inputs of logcumsumexp are 10000, where its result has lost digits in torch's float64 too.
        large = name == "logcumsumexp" and operands[0].abs().max() > 1000
        check(record, sample, operands, rig, idle=True, slack=1000 if large else 4)
        worked |= bool(rig.work)
        if worked and FEW and operands[0].numel() > 1:
            break
    assert worked


def test_error_inputs(op_db, rig):
    infos = [(name, info) for name in NAMES for info in op_db if info.name == NAMES[name] and info.error_inputs_func]
    errors = [(BY_NAME[name], error) for name, info in infos for error in info.error_inputs(rig.device)]
    assert errors
    for record, error in errors:
        operands, sample = _call(error.sample_input, record)
        with pytest.raises(error.error_type, match=error.error_regex):
            sample(record.op, [x.detach().requires_grad_(x.is_floating_point()) for x in operands])
    assert not rig.work
