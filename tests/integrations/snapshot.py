"""All that watching might leave behind in a process."""

import os
import sys
import threading

import torch

WATCHED = ("torch", "subprocess", "threading", "_thread", "multiprocessing", "sys", "builtins", "copy", "warnings")


def snapshot():
    """Holds the objects themselves, so that no id is used twice."""
    state = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in WATCHED:
            for key, value in list(vars(module).items()):
                if callable(value) or type(value) is tuple:
                    state[name, key] = value
                if issubclass(type(value), type) and str(value.__module__).partition(".")[0] in WATCHED:
                    state.update({(name, key, inner): member for inner, member in vars(value).items()})
    return state, {
        "environment": dict(os.environ),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "included": repr(torch._C._dispatch_tls_local_include_set()),
        "excluded": repr(torch._C._dispatch_tls_local_exclude_set()),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "kernels": [torch._C._dispatch_dump(name) for name in ("aten::add.Tensor", "aten::lstm.input", "c10d::send")],
        "hooks": [len(value) for key, value in vars(torch.nn.modules.module).items() if key.endswith("hooks")],
        "step hooks": len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        "stance": repr(torch._dynamo.eval_frame._stance),
        "cuda": (torch.cuda.is_available(), torch.cuda.is_initialized(), str(torch.get_default_device())),
    }


def differences(before):
    """What has changed, and what newer modules have kept of torchsan's."""
    (objects, values), (objects_now, values_now) = before, snapshot()
    changed = [key for key in objects if objects_now.get(key) is not objects[key] and _is_fixed(key, objects[key])]
    kept = [key for key in objects_now.keys() - objects.keys() if _is_torchsans(objects_now[key])]
    return [*changed, *kept, *((key, values_now[key]) for key in values if values[key] != values_now[key])]


def _is_fixed(key, value):
    """IPython sets its hook anew for each cell, and counters count."""
    return key[0] != "builtins" and key != ("sys", "excepthook") and type(value) is not int


def _is_torchsans(value):
    code = value.__code__ if type(value) is type(snapshot) else None
    return code is not None and f"{os.sep}torchsan{os.sep}" in code.co_filename
