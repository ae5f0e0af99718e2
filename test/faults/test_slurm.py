"""The manual's Slurm script on a real Slurm. tools/test-slurm runs this."""

import getpass
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

from faults.job import FAULTS, JobTest, model
from support.folders import write_files
from support.program import PATIENCE, PROGRAM, ROOT

SLURM_CONF = """\
ClusterName=unquant
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node Default=YES State=UP
"""

# Stands in for unquant on the PATH, so that task 1 is sure to be midway when it is requeued.
PAUSING_PROGRAM = """\
#!/bin/sh
if [ "$SLURM_ARRAY_TASK_ID" = 1 ] && [ -z "$SLURM_RESTART_COUNT" ]; then
  echo "$$ $SLURM_ARRAY_JOB_ID" > '{folder}/paused'
  export LD_PRELOAD='{faults}' FAULT_ROOT='{root}' FAULT_ACTION=SIGSTOP FAULT_AT={at}
fi
echo "$SLURM_ARRAY_TASK_ID:$SLURM_RESTART_COUNT" >> '{folder}/starts'
exec '{program}' "$@"
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Slurm(JobTest):
    def setUp(self):
        super().setUp()
        # The daemons ask for no credentials, and listen on the address of the host's name.
        address = socket.gethostbyname(socket.gethostname())
        self.assertRegex(address, r"^127\.", "this host's name must resolve to loopback")
        self.cluster = self.folder()
        settings = SLURM_CONF.format(
            user=getpass.getuser(),
            folder=self.cluster,
            controller_port=free_port(),
            node_port=free_port(),
        )
        write_files(self.cluster, {"slurm.conf": settings})
        (self.cluster / "state").mkdir()
        (self.cluster / "spool").mkdir()
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.env["SLURM_CONF"] = str(self.cluster / "slurm.conf")
        self.env["PATH"] = f"{self.cluster}:{self.env['PATH']}"
        self.env["CPUS"] = "1"
        self.daemon("slurmctld")
        self.daemon("slurmd", "-N", "node")
        self.wait_for("the node", lambda: self.slurm("sinfo", "-ho%t", check=False) == "idle")
        self.addCleanup(self.slurm, "scancel", "--name=unquant")

    def daemon(self, name, *arguments):
        with open(self.cluster / f"{name}.out", "w") as log:
            process = subprocess.Popen(
                [name, "-D", *arguments], env=self.env, cwd=self.cluster, stdout=log, stderr=log
            )
        self.addCleanup(process.wait)
        self.addCleanup(process.send_signal, signal.SIGTERM)

    def slurm(self, *command, check=True):
        return subprocess.run(
            list(map(str, command)),
            env=self.env,
            cwd=self.cluster,
            stdout=subprocess.PIPE,
            text=True,
            check=check,
        ).stdout.strip()

    def wait_for(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                self.fail(f"gave up waiting for {what}\n{self.logs()}")
            time.sleep(0.2)

    def logs(self):
        return "".join(path.read_text() for path in self.cluster.glob("*.out"))

    def paused_array(self):
        """The array's id, once task 1 stands still."""
        note = self.cluster / "paused"
        if not (note.exists() and note.read_text()):
            return None
        pid, array = note.read_text().split()
        return array if "(stopped)" in Path("/proc", pid, "status").read_text() else None

    def test_an_array_with_a_requeued_task(self):
        self.prepare(model(1, size=256, scales=[1] * 9), flags=("--max-shard-size", "128KiB"))
        self.assert_succeeds(self.start("--part", "1/3"))
        midway = [op for op in self.logged() if op.name == "pwrite"][-2]
        self.reset()
        program = self.cluster / "unquant"
        program.write_text(
            PAUSING_PROGRAM.format(
                folder=self.cluster,
                faults=FAULTS,
                root=self.root,
                at=midway.number,
                program=PROGRAM,
            )
        )
        program.chmod(0o755)

        last = self.slurm(ROOT / "tools/slurm-convert", 3, self.source, self.dest, *self.flags)
        self.wait_for("task 1 to be midway", self.paused_array)
        finished = self.staged_shards()
        self.assertTrue(finished)
        task = f"{self.paused_array()}_1"
        self.slurm("scontrol", "requeue", task)
        self.wait_for("the requeue", lambda: self.slurm("squeue", "-hj", task, "-o%t") == "PD")
        # Slurm would wait two minutes, and it refuses a start in the same second as the requeue.
        self.slurm("scontrol", "update", f"JobId={task}", "StartTime=now+3")
        self.wait_for("an empty queue", lambda: not self.slurm("squeue", "-h"))

        self.assertIn("JobState=COMPLETED", self.slurm("scontrol", "show", "job", last))
        starts = (self.cluster / "starts").read_text().split()
        self.assertEqual(
            (sorted(starts[:-1]), starts[-1]), (["0:", "1:", "1:1", "2:"], ":"), self.logs()
        )
        self.assertLessEqual(finished, self.published())
        self.assert_complete()
