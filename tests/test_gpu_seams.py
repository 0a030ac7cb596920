"""What the virtual GPUs offer to checks: their model, their events, and a way to compute that can be replaced."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from torchsan import virtual
from torchsan.config import ProbeOptions
from torchsan.config.gpu_models import GpuModel
from torchsan.probe import bus, core
from torchsan.probe.cuda.defects import DefectExposed
from torchsan.probe.events import gpu
from torchsan.probe.events.gpu import StreamId
from torchsan.probe.events.loop import Step
from torchsan.probe.operators import Operators
from torchsan.probe.tensors import origins
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.runlog import EventWriter, RunDirectory
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.ops.computing import Computing


@contextlib.contextmanager
def heard(*kinds, model=None, computing=None, gpus=2):
    """Yield the events of these kinds, from a probe that has nothing but virtual GPUs."""
    probe, events = core.Probe(ProbeOptions(""), EventWriter(RunDirectory(""))), []
    probe.open()
    with contextlib.closing(probe):
        for kind in *kinds, bus.ListenerFailed:
            bus.subscribe(kind, events.append)
        origins.install(probe.patches)
        if gpus:
            virtual.install(probe.patches, Machine("test", gpus, model or GpuModel()), computing=computing)
        yield events


def test_model_feeds_the_properties_the_memory_and_attention():
    t4 = GpuModel("T4", 16 << 30, 7, 5, attention_backends=("mem_efficient",))
    with heard(model=t4):
        assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("T4", (7, 5))
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties().total_memory == 16 << 30
        query = torch.ones(1, 1, 2, 8, device="cuda").half()
        flash = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)
        with flash, pytest.raises(RuntimeError, match="No available kernel"):
            F.scaled_dot_product_attention(query, query, query)


@pytest.mark.parametrize(("major", "issues"), [(8, []), (9, [196678])])
def test_model_decides_the_defects(major, issues):
    model = GpuModel(major=major, attention_backends=("cudnn", "flash", "mem_efficient"), stands_for_any=False)
    with heard(DefectExposed, model=model) as events:
        query = torch.ones(1, 1, 64, 8, device="cuda").half().requires_grad_()
        F.scaled_dot_product_attention(query, query, query, query.new_full((64, 64), -1000))
    assert [event.defect.issue for event in events] == issues


def test_waits_are_events():
    with heard(gpu.EventRecorded, gpu.EventWaited, gpu.StreamWaited, gpu.DeviceWaited, gpu.StreamRecorded) as events:
        side, tensor = torch.cuda.Stream(), torch.ones(1, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        event = side.record_event()
        event.wait()
        event.synchronize()
        side.synchronize()
        tensor.record_stream(side)
        torch.cuda.synchronize(1)
    main, side = StreamId(0, 0), StreamId(0, 1)
    assert events == [
        gpu.StreamWaited(main, side),
        gpu.EventRecorded(event, side),
        gpu.EventWaited(event, main),
        gpu.EventWaited(event, None),
        gpu.StreamWaited(side, None),
        gpu.StreamRecorded(tensor, side),
        gpu.DeviceWaited(1),
    ]


def test_a_collective_and_its_wait_share_their_work():
    with heard(gpu.OperatorRan, gpu.CollectiveIssued, gpu.CollectiveWaited) as events:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
            work.wait()
        finally:
            dist.destroy_process_group()
    assert [event.work for event in events] == [work, work]


def test_operators_on_watched_memory_tell_their_reads_and_writes():
    with heard(gpu.OperatorRan) as events:
        a, b = torch.ones(1, device="cuda:1"), torch.ones(1, device="cuda:1")
        core.of_probe(Watchlist).add(a.untyped_storage(), "test", True)
        c = a * b
        torch.neg(a, out=b)
        b.neg_()
        c.add_(a)
        names = {id(a): "a", id(b): "b", id(c): "c"}
        seen = [["".join(names[id(t)] for t in each) for each in (e.reads, e.writes, e.created)] for e in events]
    assert seen == [["ab", "c", "c"], ["a", "b", ""], ["ca", "c", ""]]
    assert {event.stream for event in events} == {(1, 0)}


def test_allocations_are_events_for_as_long_as_a_check_listens():
    with heard(gpu.Allocated, gpu.Released) as events:
        bus.publish(Step(None, 5))
        tensor = torch.ones(200, device="cuda:1")
        with bus.muted():
            del tensor
        assert (torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)) == (0, 1024)
        kept = torch.ones(1, device="cuda")
    assert events[:2] == [
        gpu.Allocated(events[0].block, 1, 1024, events[0].site),
        gpu.Released(events[0].block, 1, 1024),
    ]
    with heard(gpu.Released) as later:
        del kept
    assert later == []


@pytest.mark.parametrize("has_values", [True, False])
def test_devices_are_kept_whatever_computes_and_only_values_are_left_unread(has_values):
    def kernel_of(operator):
        return (lambda keys, a, b: torch.zeros(a.shape)) if operator.packet == "mm" else operator.redispatch

    with heard(DefectExposed, computing=Computing(kernel_of, has_values=has_values)) as events:
        ones = torch.ones(50, 50, device="cuda:1", requires_grad=True)
        product = ones @ ones
        assert (product.device.index, product.sum().item()) == (1, 0)
        with pytest.raises(RuntimeError, match="same device"):
            ones @ torch.ones(50, 50)
        F.multilabel_margin_loss(product, torch.full((50, 50), 40, device="cuda:1"))
    assert len(events) == has_values


def test_a_listener_hears_new_threads_without_virtual_gpus():
    with heard(gpus=0) as events:
        operators = core.of_probe(Operators)
        operators.start(core.current.patches)
        operators.listen(["aten::neg"], lambda name, kernel: lambda *args: events.append(name) or kernel(*args))
        thread = threading.Thread(target=torch.ones(1).neg)
        thread.start()
        thread.join()
    torch.ones(1).neg()
    assert events == ["aten::neg"]


def test_views_share_the_facts_of_their_storage():
    tensor = torch.ones(2)
    facts_of(tensor.untyped_storage()).is_received = facts_of(None).is_received = True
    others = tensor[1:].untyped_storage(), tensor.clone().untyped_storage(), None
    assert [facts_of(storage).is_received for storage in others] == [True, False, False]
