"""`make cluster`: SeaweedFS as S3, Dask, Slurm and MLflow, on four hosts. It needs root."""

import json
import shutil

import pytest

from tests import tiny
from tests.cluster.hosts import ADDRESSES, BUILD, Hosts, wait_until

SLURM = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
ReturnToService=2
StateSaveLocation=/mnt/slurm
SlurmdSpoolDir=/mnt/slurmd
SlurmctldPidFile=/mnt/slurmctld.pid
SlurmdPidFile=/mnt/slurmd.pid
NodeName=node[1-2] CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def bucket(hosts):
    """s3://team, and a function that runs Python with an s3fs client as `s3`."""
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (hosts.folder / "head/s3.json").write_text(json.dumps({"identities": [user]}))
    flags = ["-dir=/mnt", f"-ip={ADDRESSES['head']}", "-s3", "-s3.config=s3.json", "-master.telemetry=false"]
    sizes = ["-master.volumeSizeLimitMB=256", "-volume.max=40"]
    hosts.start("head", BUILD / "seaweedfs/bin/weed", "server", *flags, *sizes, log="seaweedfs")
    wait_until(lambda: hosts.listens(8333), 90, "SeaweedFS")

    def run(code):
        return hosts.run("head", "python", "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); {code}")

    run("s3.mkdir('team')")
    return run


@pytest.fixture(scope="session")
def stored_model(hosts, bucket, tokenizer):
    folder = tiny.save_model(hosts.folder / "head/model", tokenizer)
    hosts.run("head", "codetune", "copy", "model", "s3://team/model")
    shutil.rmtree(folder)
    return "s3://team/model"


@pytest.fixture(scope="session")
def slurm(hosts):
    (hosts.folder / "slurm.conf").write_text(SLURM)
    (hosts.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    hosts.variables["SLURM_CONF"] = str(hosts.folder / "slurm.conf")
    hosts.start("head", "slurmctld", "-D", log="slurmctld")
    for node in ("node1", "node2"):
        hosts.start(node, "slurmd", "-D", log=f"slurmd-{node}")
    wait_until(
        lambda: hosts.attempt("head", "sinfo", "-h", "-o", "%D %t").stdout.strip() == "2 idle", 60, "Slurm"
    )


@pytest.fixture(scope="session")
def mlflow(hosts):
    python = BUILD / "mlflow/bin/python"
    flags = [
        "--host",
        "head",
        "--workers",
        1,
        "--allowed-hosts",
        "head:5000",
        "--backend-store-uri",
        "sqlite:///runs.db",
    ]
    hosts.start(
        "head",
        python,
        "-m",
        "mlflow",
        "server",
        *flags,
        log="mlflow",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    wait_until(lambda: hosts.listens(5000), 120, "MLflow")
