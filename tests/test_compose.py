"""The Compose set-up, as far as it can be checked with no Docker engine."""

import json
import os
import re
import subprocess
from pathlib import Path

import psycopg
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.testing import WorkflowEnvironment

from bide.store.sql import Store
from bide.worker.binary import temporal_binary
from tests.postgres import Postgres
from tests.programs import docker_compose

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def services():
    command = [docker_compose(), "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    checked = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert (checked.returncode, checked.stderr) == (0, "")
    return json.loads(checked.stdout)["services"]


def test_nothing_is_open_to_other_machines(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_every_image_is_pinned(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    images += re.findall(r"^FROM (\S+)", (ROOT / services["worker"]["build"]["dockerfile"]).read_text(), re.MULTILINE)
    assert [image for image in images if not re.search(r":\d+\.\d+", image)] == []
    assert services["schema"]["image"].split(":")[1] == services["temporal"]["image"].split(":")[1]


def test_data_is_on_a_named_volume_and_every_mounted_file_exists(services):
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    assert [(mount["source"], mount["target"]) for mount in mounts if mount["type"] == "volume"] == [
        ("postgres", "/var/lib/postgresql/data")
    ]
    files = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    files += [ROOT / services[job]["command"][0].lstrip("/") for job in ("schema", "namespace")]
    assert [file for file in files if not file.exists()] == []


def test_the_worker_starts_only_after_all_that_it_needs_is_ready(services):
    for later, earlier in [("worker", "namespace"), ("namespace", "temporal"), ("temporal", "schema")]:
        ready = "service_healthy" if "healthcheck" in services[earlier] else "service_completed_successfully"
        assert services[later]["depends_on"][earlier]["condition"] == ready
    assert services["schema"]["depends_on"]["postgres"]["condition"] == "service_healthy"


async def test_the_workers_store_opens_on_the_database_that_the_script_makes(services):
    with Postgres(user="temporal") as postgres:
        with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
            for statement in (ROOT / "deploy/databases.sql").read_text().split(";"):
                connection.execute(statement)
        url = services["worker"]["environment"]["BIDE_STORE"]
        assert "@postgres:5432/" in url
        store = Store(url.replace("@postgres:5432/", f"@127.0.0.1:{postgres.port}/"))
        assert await store.get(await store.put([b"kept"], run_id="run")) == [b"kept"]
        await store.close()


async def test_the_namespace_job_makes_its_namespace_and_can_run_again(tmp_path):
    binary = await temporal_binary()
    (tmp_path / "temporal").symlink_to(binary)
    # A dev server always has `default`, so the job is given another name to make.
    script = (ROOT / "deploy/namespace.sh").read_text().replace("--namespace default", "--namespace made")
    quiet = ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    async with await WorkflowEnvironment.start_local(
        dev_server_existing_path=str(binary), dev_server_extra_args=quiet
    ) as server:
        address = server.client.service_client.config.target_host
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TEMPORAL_ADDRESS": address}
        for _ in range(2):
            subprocess.run(["sh", "-c", script], env=environment, check=True)
        made = await server.client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="made"))
        assert made.config.workflow_execution_retention_ttl.ToTimedelta().days == 90
