"""Plants a fault in real ranks from outside the product, for the tests and for benchmarks/faults.

Python imports this file in every process whose PYTHONPATH has this folder, which a case arranges through `env`. PLANT
names the fault: a key of one of the tables here, or a function in model_faults.py. A fault that ends a rank strikes
rank PLANT_RANK in the optimizer, at step PLANT_STEP. PLANT_SIZE is the relative size of a numerical error.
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


def crash():
    raise ZeroDivisionError("planted")


def sleep_for_ever():
    time.sleep(3600)


def spin_for_ever():
    """Spin in a second thread while the first sleeps, as a GPU's backward does. Asking for the stack crashes it."""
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


def end_the_rank_at_its_step(optimizer, *_):
    global steps
    steps += 1
    is_chosen_rank = os.environ["RANK"] == os.environ.get("PLANT_RANK", "1")
    if is_chosen_rank and steps == int(os.environ.get("PLANT_STEP", 2)):
        ENDINGS[os.environ["PLANT"]]()


def double_gradients(module, inputs, output):
    if type(module).__name__ == "GPT":
        output.register_hook(lambda gradient: gradient * 2)


def scale_logits(module, inputs, output):
    return output * 4 if type(module).__name__ == "GPT" else None


def save_two_gigabytes(module, inputs, output):
    """Multiply by one element of a large tensor, so that autograd saves the whole storage for the backward."""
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


def corrupt_all_reduce():
    """Change one element of every sum on one rank, as a faulty link would."""
    dist = sys.modules["torch"].distributed
    all_reduce = dist.all_reduce

    def faulty(tensor, **options):
        all_reduce(tensor, **options)
        tensor[-1] += os.environ["RANK"] == os.environ["PLANT_RANK"]

    dist.all_reduce = faulty


FORWARD_HOOKS = {hook.__name__: hook for hook in (double_gradients, scale_logits, save_two_gigabytes)}
STEP_HOOKS = {hook.__name__: hook for hook in (grow_the_optimizer_state, leak_objects, leak_memory, dawdle)}


def plant():
    """Plant the fault in a rank that has just been forked, if the launcher had imported torch by then."""
    global planted
    if planted or not {"RANK", "PLANT"} <= set(os.environ) or "torch" not in sys.modules:
        return
    planted = True
    from torch.nn.modules.module import register_module_forward_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    fault = os.environ["PLANT"]
    if fault in FORWARD_HOOKS:
        register_module_forward_hook(FORWARD_HOOKS[fault])
    elif fault in STEP_HOOKS:
        register_optimizer_step_pre_hook(STEP_HOOKS[fault])
    elif fault == corrupt_all_reduce.__name__:
        corrupt_all_reduce()
    elif fault in ENDINGS:
        register_optimizer_step_pre_hook(end_the_rank_at_its_step)
    else:
        import model_faults

        model_faults.plant(fault)


os.register_at_fork(after_in_child=plant)
