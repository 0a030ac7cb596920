"""Build the edits that bring a stray to its GPU: where it is made if possible, else where it is used."""

import ast
from collections.abc import Iterator
from types import FrameType

import torch

from torchsan.checks.device.strays import Stray, device_expression
from torchsan.checks.edits import before_statement, suffixed, with_device
from torchsan.checks.labels import shape_of
from torchsan.findings import Edit
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, variables_of
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.tensors.device_names import DEVICE, device_names
from torchsan.probe.tensors.origins import How, Origin, origin_of

NO_VALUES = ("shape", "size", "dtype", "device", "numel", "dim")


def moving(stray: Stray) -> list[Edit]:
    device = stray.partner.device
    at_source = with_device(stray.origin, device_expression(stray.origin, stray.scene, device))
    return at_source or _in_loop_over_batches(stray) or moving_at_use(stray)


def moving_at_use(stray: Stray) -> list[Edit]:
    """Move the stray on the failing line, or else the tensor there that it is computed from."""
    site, origin = stray.scene.site, stray.origin
    if site is None:
        return []
    makers = [source.call_at(each) for each in origin.stack if each.code is site.code]
    sources = (node for node, value in _operands_at(stray.scene) if node in makers or _has_source(value, origin))
    operand = operand_at(stray.scene, stray.tensor) or next(sources, None)
    return suffixed(site, operand, move_to(stray.partner.device, stray.scene, site)) if operand else []


def operand_at(scene: Scene, tensor: torch.Tensor) -> ast.expr | None:
    """Find the name by which the failing line reads the tensor, or one that a library has made it from."""
    held = [(node, value) for node, value in _operands_at(scene) if isinstance(value, torch.Tensor)]
    alike = [node for node, value in held if _description(value) == _description(tensor)]
    return next((node for node, value in held if value is tensor), alike[0] if len(alike) == 1 else None)


def _operands_at(scene: Scene) -> Iterator[tuple[ast.expr, object]]:
    """Yield what the failing call reads, each with its value if it is a name. Weights are moved with their module."""
    if (site := scene.site) and (frame := scene.frame_running(site.code)):
        for failing in source.nodes_around(site)[:1]:
            operands = ((node, source.value_of(node, frame)) for node in _operands(failing))
            yield from (pair for pair in operands if not isinstance(pair[1], torch.nn.Parameter))


def move_to(device: torch.device, scene: Scene, site: Site) -> str:
    """Return the call, such as ".to(device)", by which the code at this site could move something to that GPU."""
    frame = scene.frame_running(site.code)
    if name := frame and next(_names_of(device, frame, site, is_now=site in scene.stack), None):
        return f".to({name})"
    return ".cuda()" if device.index == torch.cuda.current_device() else f'.to("{device}")'


def _names_of(device: torch.device, frame: FrameType, site: Site, *, is_now: bool) -> Iterator[str]:
    """Yield the expressions that give the device. For a line that ran earlier, only those that were set by then."""
    is_replica = data_parallel.running_replica() is not None  # A variable would name one GPU for all replicas.
    for name in device_names(frame, torch.cuda.current_device()):
        is_usable = is_now if name.is_tensor else not is_replica and (is_now or _is_set_before(name.name, site))
        if is_usable and name.gpu == device.index:
            yield name.expression
    statement = source.enclosing(site, ast.stmt)
    for text, value in source.values_in(statement, frame) if is_now and statement else ():
        if isinstance(value, torch.Tensor) and value.device == device:
            yield f"{text}.device"
    for text, owner in () if is_replica else variables_of(frame).items():
        held = source.value_of(ast.Attribute(ast.Name(text), "device"), frame)
        is_setting = type(held) in (str, DEVICE) and str(held) in ("cuda", str(device)) and _is_set_before(text, site)
        if is_setting or (is_now and isinstance(owner, torch.Tensor) and owner.device == device):
            yield f"{text}.device"


def _is_set_before(name: str, site: Site) -> bool:
    scope = source.enclosing(site, ast.FunctionDef) or source.tree_of(site.file)
    stores = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)]
    return all(store.lineno < site.line for store in stores)


def _description(tensor: torch.Tensor) -> tuple[object, ...]:
    return shape_of(tensor), tensor.dtype, tensor.device


def _has_source(value: object, origin: Origin) -> bool:
    own = origin_of(value) if isinstance(value, torch.Tensor) else None
    return own is not None and own.shares_source_with(origin) and own.device == origin.device


def _operands(parent: ast.AST) -> Iterator[ast.expr]:
    """Yield each expression whose values a node reads, the outer before the inner. A copy would swallow a write."""
    for node in ast.iter_child_nodes(parent):
        is_target = isinstance(getattr(node, "ctx", None), ast.Store) or getattr(node, "arg", None) == "out"
        is_edited_or_measured = isinstance(node, ast.Attribute) and (node.attr.endswith("_") or node.attr in NO_VALUES)
        if not (is_target or is_edited_or_measured or isinstance(node, ast.stmt)):
            yield from [node] if isinstance(node, ast.expr) else []
            yield from _operands(node)


def _in_loop_over_batches(stray: Stray) -> list[Edit]:
    """Move a tensor of the batch at the top of the loop that takes it from the DataLoader."""
    site = stray.origin.site
    frame = stray.scene.frame_running(site.code) if site and stray.origin.how is How.BATCH else None
    loop = source.enclosing(site, ast.stmt) if site else None
    if site is None or frame is None or not isinstance(loop, ast.For):
        return []
    variables = variables_of(frame)
    held = {n.id: variables.get(n.id) for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
    origins = {name: origin_of(value) for name, value in held.items() if isinstance(value, torch.Tensor)}
    names = [name for name, origin in origins.items() if origin.derived is stray.origin.derived]
    move = move_to(stray.partner.device, stray.scene, site)
    return before_statement(site, loop.body[0], f"{names[0]} = {names[0]}{move}") if names else []
