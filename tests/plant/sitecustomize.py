"""Plants a fault in real ranks from outside the product. A case reaches it through `env`.

PLANT names the fault and PLANT_RANK its rank. Faults that end a rank strike in the optimizer, at step PLANT_STEP.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

steps = 0
planted = False
leaked = []


def here():
    return os.environ.get("RANK") == os.environ.get("PLANT_RANK", "1")


def crash():
    raise ZeroDivisionError("planted")


def sleep_for_ever():
    time.sleep(3600)


def spin_for_ever():
    """In a second thread while the first sleeps, as a GPU's backward does. Asking for its stack can crash it."""
    signal.signal(signal.SIGURG, lambda *_: ctypes.string_at(0))
    thread = threading.Thread(target=sum, args=(iter(lambda: 0, 1),))
    thread.start()
    thread.join()


def exhaust_memory():
    if "PLANT_CGROUP" in os.environ:
        Path(os.environ["PLANT_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
    return [b"x" * 2**24 for _ in range(128)]


ENDINGS = {
    "crash": crash,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "oom": exhaust_memory,
    "hang": sleep_for_ever,
    "spin": spin_for_ever,
}


def before_step(optimizer, *_):
    global steps
    steps += 1
    if here() and steps == int(os.environ.get("PLANT_STEP", 2)):
        ENDINGS[os.environ["PLANT"]]()


def double_gradients(module, inputs, output):
    if type(module).__name__ == "GPT":
        output.register_hook(lambda gradient: gradient * 2)


def scale_logits(module, inputs, output):
    return output * 4 if type(module).__name__ == "GPT" else None


def save_two_gigabytes(module, inputs, output):
    """The multiplication saves one element for its backward, and with it the whole storage."""
    if type(module).__name__.endswith("Embedding"):
        return output * output.new_ones(2 * 10**9 // output.element_size())[0]
    return None


def grow_the_optimizer_state(optimizer, *_):
    parameter, state = next(iter(optimizer.state.items()), (None, {"ballast": None}))
    if "ballast" not in state:
        state["ballast"] = sys.modules["torch"].empty(5 * 10**8, device=parameter.device)


def leak_objects(*_):
    leaked.extend([] for _ in range(5))


def leak_memory(optimizer, *_):
    leaked.append(optimizer.param_groups[0]["params"][0].new_ones(5 * 10**6))


def dawdle(*_):
    time.sleep(3)


FORWARD_HOOKS = {each.__name__: each for each in (double_gradients, scale_logits, save_two_gigabytes)}
STEP_HOOKS = {each.__name__: each for each in (grow_the_optimizer_state, leak_objects, leak_memory, dawdle)}


def plant():
    global planted
    if planted or not {"RANK", "PLANT"} <= set(os.environ) or "torch" not in sys.modules:
        return
    planted = True
    from torch.nn.modules.module import register_module_forward_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    fault = os.environ["PLANT"]
    if fault in FORWARD_HOOKS:
        register_module_forward_hook(FORWARD_HOOKS[fault])
    else:
        register_optimizer_step_pre_hook(STEP_HOOKS.get(fault, before_step))


os.register_at_fork(after_in_child=plant)
