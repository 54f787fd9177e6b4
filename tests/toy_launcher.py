"""A complete launcher that the product does not have, with its row. Its nodes are plain processes on this machine.

The tests copy this file into the package, to show that a new launcher takes one file and one row.
"""

import shlex
import subprocess
import sys
from contextlib import suppress

from repro.launch.agent.messages import AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher

ROW = 'LauncherSpec("toy", "repro.launch.launchers.toy:LAUNCHER", "starts a process for each node", is_remote=True)'


def agent_command(node):
    return [sys.executable, "-m", "repro", "node", str(node)]


class ProcessNodes(NodeGroup):
    def __init__(self, request):
        super().__init__(request)
        self.agents = []

    def start(self):
        for node in range(self.request.nodes):
            with self.stream(node).open("wb") as stream, self.log(node).open("wb") as log:
                self.agents.append(
                    subprocess.Popen(agent_command(node), stdin=subprocess.PIPE, stdout=stream, stderr=log)
                )

    def name(self, node):
        return f"toy node {node}"

    def addresses(self):
        return ["127.0.0.1" for _ in self.agents]

    def send(self, data):
        # These nodes are never paused. A real launcher needs a thread or a file here, so that it cannot block.
        for agent in self.agents:
            with suppress(BrokenPipeError):
                agent.stdin.write(data)
                agent.stdin.flush()

    def exit_of(self, node):
        code = self.agents[node].poll()
        return None if code is None else AgentExited(code, oom_kills=0)

    def close(self):
        for agent in self.agents:
            agent.communicate()
        return []


LAUNCHER = Launcher(
    launch=lambda request, observer: watch_nodes(ProcessNodes(request), observer),
    commands=lambda request: "".join(shlex.join(agent_command(node)) + "\n" for node in range(request.nodes)),
    unavailable=lambda site: None,
)
