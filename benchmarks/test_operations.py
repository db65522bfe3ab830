"""Every operation, beside the fastest library that can do the same job. They take turns."""

import copy
from functools import partial
from itertools import chain

import operations
import peers
import pytest
from architectures import ARCHITECTURES, PRETRAINED, Subject
from memory import release_freed
from operations import ORIGINALS
from race import micros, quickest, race_in_loop

pytest.importorskip("diffusers")
pytest.importorskip("torch_ema")
NEW_MEMORY = ", in new memory"
OPERATIONS = ["construct", "update", "applied", "copy_to", "copy_to(other)", "export", "save"]
OPERATIONS += ["load", "load_average", "distance", "update_bn"]
OPERATIONS += ["construct" + NEW_MEMORY, "applied" + NEW_MEMORY]
SECONDS = 0.4  # of the rivals' time, for each figure


@pytest.fixture(scope="module", params=[*PRETRAINED, *ARCHITECTURES])
def subject(request):
    return Subject(request.param, request.config.getoption("--device"))


@pytest.fixture(scope="module")
def models(subject):
    return subject.model, copy.deepcopy(subject.model)


@pytest.fixture(scope="module")
def ours(models):
    return operations.of_tadema(*models)


@pytest.fixture(scope="module")
def originals(models):
    """For each library, under every setting."""
    settings = {"diffusers": [{"foreach": False}, {"foreach": True}], "torch_ema": [{}]}
    return {
        name: [operations.of_list(name, module, *models, **options) for options in settings[name]]
        for name, module in ORIGINALS.items()
    }


@pytest.fixture(scope="module")
def rivals(subject, models, originals):
    updates = quickest(subject.device, peers.all_updates(subject.model), 2)
    updates = [{"update": update} for update in updates]
    return [*chain(*originals.values()), operations.of_averaged_model(*models), *updates]


def compare(benchmark, subject, case, ours, rivals):
    """Repeated calls get memory that was just freed. The one call of a real run does not."""
    operation, is_new = case.removesuffix(NEW_MEMORY), case.endswith(NEW_MEMORY)
    before = partial(release_freed, subject.device) if is_new else lambda: None
    calls = quickest(subject.device, [own[operation] for own in rivals if operation in own], 2)
    seconds, peer = race_in_loop(benchmark, subject.device, before, ours[operation], calls, SECONDS)
    row = {"model": subject.name, "operation": case, "tadema µs": micros(seconds)}
    return {**row, "lead": round(peer / seconds, 2)}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ema(benchmark, record, subject, ours, rivals, threads, operation):
    if operation == "update_bn" and subject.name != "ResNet-18":
        pytest.skip("needs a model with BatchNorm that takes a batch of images")
    title = f"Operations of EMA, {threads} thread{'s' * (threads > 1)}"
    record(title, compare(benchmark, subject, operation, ours, rivals))


@pytest.mark.parametrize("operation", ["applied", "copy_to", "load"])  # the rest are inherited
@pytest.mark.parametrize("library", ORIGINALS)
def test_drop_in(benchmark, record, subject, models, originals, library, operation):
    ours = operations.of_list(library, f"tadema.compat.{library}", *models)
    row = compare(benchmark, subject, operation, ours, originals[library])
    record(f"Operations of the {library.replace('_', '-')} drop-in", row)
