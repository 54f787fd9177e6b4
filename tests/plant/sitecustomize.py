"""Plants a fault in real ranks from outside the product. A case reaches it through `env`.

PLANT names the fault and PLANT_RANK its rank. Faults that end a rank strike in the optimizer, at step PLANT_STEP.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

steps = 0
planted = False


def here():
    return os.environ.get("RANK") == os.environ.get("PLANT_RANK", "1")


def crash():
    raise ZeroDivisionError("planted")


def sleep_for_ever():
    time.sleep(3600)


def spin_for_ever():
    while True:
        pass


def exhaust_memory():
    Path(os.environ["PLANT_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
    return [b"x" * 2**24 for _ in range(64)]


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


def plant():
    global planted
    if planted or "RANK" not in os.environ or "torch" not in sys.modules:
        return
    planted = True
    from torch.nn.modules.module import register_module_forward_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    hooks = {"double_gradients": double_gradients, "scale_logits": scale_logits}
    if os.environ["PLANT"] in hooks:
        register_module_forward_hook(hooks[os.environ["PLANT"]])
    else:
        register_optimizer_step_pre_hook(before_step)


os.register_at_fork(after_in_child=plant)
