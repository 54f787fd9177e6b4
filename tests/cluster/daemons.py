"""Starts the daemons for the tests. Each has its own folder and ports, and leaves the machine's own daemons alone."""

import os
import shutil
import socket
import stat
import subprocess
from pathlib import Path

from tests.support import need, wait_for


def need_programs(*names):
    """Skip the test, or fail it in CI, unless we are root and all of these programs are installed."""
    need(os.geteuid() == 0, f"{names[0]} needs root")
    for name in names:
        need(shutil.which(name), f"{name} is not installed; see .ci/install")


def free_port():
    """Return a port on the loopback interface that nothing uses at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon:
    """A background process. Creating one starts it, and waits until `ready()` is true."""

    def __init__(self, command, log, ready, env=None):
        with log.open("ab") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=env, start_new_session=True)
        try:
            wait_for(lambda: self.process.poll() is not None or ready(), 120)
        except BaseException:
            self.stop()
            raise
        need(self.process.poll() is None, f"{command[0]} cannot run here: {log.read_text()[-400:]}")

    def stop(self):
        self.process.terminate()
        self.process.wait(120)


class Dockerd:
    """A Docker daemon of our own. Calling it runs a `docker` command against it, and returns the output."""

    def __init__(self, folder):
        need_programs("dockerd", "docker")
        folder.mkdir()
        (folder / "daemon.json").write_text("{}")
        self.folder, self.address = folder, f"unix://{folder}/docker.sock"
        self.start()

    def start(self):
        places = {"data-root": "data", "exec-root": "exec", "pidfile": "pid", "config-file": "daemon.json"}
        command = ["dockerd", f"--host={self.address}"]
        command += [f"--{option}={self.folder / name}" for option, name in places.items()]
        command += [f"--containerd-namespace={self.folder.name}", "--bridge=none"]
        command += [f"--{option}=false" for option in ("iptables", "ip6tables", "ip-forward", "ip-masq")]
        self.daemon = Daemon(command, self.folder / "log", lambda: self.attempt("info").returncode == 0)

    def stop(self):
        self.daemon.stop()
        subprocess.run(["umount", self.folder / "exec/netns/default"], capture_output=True)

    def attempt(self, *arguments, **options):
        """Run a `docker` command that may fail, and return the finished process."""
        command = ["docker", f"--host={self.address}", *map(str, arguments)]
        environment = os.environ | {"DOCKER_BUILDKIT": "0"}
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1200, **options)

    def __call__(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def derive(self, tag, dockerfile):
        """Build an image from the text of a Dockerfile, and return its tag."""
        self("build", "--network=none", f"--tag={tag}", "-", input=dockerfile)
        return tag

    def node(self, number):
        """Return the name of a running node's container."""
        (name,) = [name for name in self("ps", "--format={{.Names}}").split() if name.endswith(f"-{number}")]
        return name

    def leftovers(self):
        """Return the ids of all containers, and of all networks but Docker's own."""
        return self("ps", "--all", "--quiet").split() + self("network", "ls", "--quiet", "--filter=type=custom").split()


class Registry:
    """An image registry on the loopback interface."""

    def __init__(self, folder):
        need_programs("docker-registry")
        folder.mkdir()
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        storage = f"{{filesystem: {{rootdirectory: {folder}/data}}}}"
        (folder / "config.yml").write_text(f"version: 0.1\nstorage: {storage}\nhttp: {{addr: '{self.address}'}}\n")

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.stop = Daemon(["docker-registry", "serve", folder / "config.yml"], folder / "log", listening).stop


class Slurm:
    """A Slurm cluster with the nodes n1 and n2, each with eight GPUs that are only device files.

    Calling it runs one of Slurm's commands against it, and returns the output.
    """

    def __init__(self, folder):
        need_programs("slurmctld", "slurmd", "sbatch", "munged", "mungekey")
        self.conf, self.daemons, host = folder / "slurm.conf", [], socket.gethostname().partition(".")[0]
        for name in ("state", "spool-n1", "spool-n2"):
            (folder / name).mkdir(parents=True)
        for number in range(8):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        settings = f"""
            ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmctldPort={free_port()} SlurmUser=root
            AuthType=auth/munge AuthInfo=socket={folder}/munge.sock CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n SlurmctldPidFile={folder}/ctld.pid
            SlurmdPidFile={folder}/%n.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            MailProg=/bin/true SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu KillWait=10
            SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0
        """.split()
        node = f"NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=4000 Gres=gpu:8"
        nodes = [f"NodeName={name} {node} Port={free_port()}" for name in ("n1", "n2")]
        self.conf.write_text("\n".join([*settings, *nodes, "PartitionName=p Nodes=n1,n2 Default=YES State=UP\n"]))
        self.env = os.environ | {"SLURM_CONF": str(self.conf)}

        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files]
        try:
            for command, ready in (
                (munged, (folder / "munge.sock").exists),
                (["slurmctld", "-D"], lambda: "is UP" in self("scontrol", "ping")),
                (["slurmd", "-D", "-N", "n1"], lambda: self.is_idle("n1")),
                (["slurmd", "-D", "-N", "n2"], lambda: self.is_idle("n2")),
            ):
                self.daemons.append(Daemon(command, folder / "log", ready, self.env))
        except BaseException:
            self.stop()
            raise

    def __call__(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=120).stdout.strip()

    def is_idle(self, node):
        """Return whether a node is up and free. The sinfo of Slurm 24.11 can call such a node mixed."""
        return "State=IDLE" in self("scontrol", "show", "node", node).split()

    def jobs(self):
        """Return the ids of the jobs that are waiting or running."""
        return self("squeue", "--noheader", "--format=%i").split()

    def stop(self):
        for daemon in reversed(self.daemons):
            daemon.stop()


def base_archive(folder):
    """Return a base image as a tar file: this machine's distribution with Python and a C compiler, but no torch."""
    need_programs("mmdebstrap")
    release = dict(line.split("=", 1) for line in Path("/etc/os-release").read_text().splitlines() if "=" in line)
    sources = Path(f"/etc/apt/sources.list.d/{release['ID']}.sources")
    sources = sources if sources.exists() else Path("/etc/apt/sources.list")
    wanted = [
        "--variant=essential",
        "--include=python3,python3-venv,libstdc++6,gcc,libc6-dev",
        release["VERSION_CODENAME"],
    ]
    made = subprocess.run(["mmdebstrap", *wanted, folder / "base.tar", sources], capture_output=True, text=True)
    need(made.returncode == 0, f"mmdebstrap failed: {made.stderr[-400:]}")
    return folder / "base.tar"
