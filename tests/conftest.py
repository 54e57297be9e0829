"""Fixtures for the whole suite: a namespace of a real Temporal server, a model endpoint, and PostgreSQL."""

import signal

import pytest

from tests.endpoint import Endpoint
from tests.postgres import Postgres
from tests.site import Site

pytest_plugins = ["bide.testing.fixtures"]

# A shell's background job ignores Ctrl-C, and so would each process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
async def site(bide_server, bide_namespace, endpoint, tmp_path):
    async with Site(bide_server.address, bide_namespace, tmp_path, endpoint.env) as site:
        yield site
