"""A new model family is one file and one row, and then works with real ranks, wrappers and checks."""

import pytest

from tests.support import extended_copy, not_held, repro, results, run, write_case

pytestmark = pytest.mark.stack

ADAPTER = '''
import torch

from repro.worker.models.base import Batch, ModelAdapter


class Perceptron(ModelAdapter):
    """A perceptron whose name is the width of its hidden layer."""

    def build(self, device):
        width = int(self.job.model.name)
        return torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 8)).to(device)

    def batch(self, step, index):
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * step + index))
        return Batch(inputs.to(self.device, self.higher_precision), [f"{step}-{index}"])

    def forward(self, module, batch):
        return module(batch.data)

    def loss(self, output, batch):
        return ((output - batch.data) ** 2).mean()
'''
ROW = """
ModelFamily(
    name="perceptron",
    case_key="perceptron",
    key_description="The width of a perceptron.",
    noun="a perceptron",
    adapter="repro.worker.models.perceptron:Perceptron",
    inapplicable_keys=("config",),
)
"""


def test_a_new_family_is_named_in_a_case_trained_and_judged():
    extended = extended_copy({"worker/models/perceptron.py": ADAPTER}, "models", ROW)
    variants = {
        "ddp": {"flags": {"distributed_mode": "ddp"}},
        "fsdp": {"flags": {"distributed_mode": "fsdp"}},
        "faster": {"flags": {"distributed_mode": "ddp", "learning_rate": 0.01}},
    }
    keys = {"model": None, "perceptron": "12", "flags": {"max_iters": 3}, "variants": variants}

    _, verdict = run(write_case(**keys), **extended)
    refused = repro("validate", write_case("other.yaml", config={"n_layer": 1}, **keys), **extended)

    assert set(results(verdict, "fsdp").values()) == {"held"} and results(verdict, "faster")["weights"] == "violated"
    assert ({finding["variant"] for finding in not_held(verdict)}, verdict["cause"]["kind"]) == ({"faster"}, "update")
    assert "'config' does not apply to a perceptron" in refused.stderr
    assert "unknown key 'perceptron'" in repro("validate", "case.yaml").stderr
