"""Name a namespace, so that one store can serve several and prune each on its own."""

from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetClusterInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

RPC_TIMEOUT = timedelta(seconds=10)


async def scope_of(client: Client) -> str:
    """A name for the client's namespace that no namespace of another cluster has."""
    service = client.workflow_service
    request = DescribeNamespaceRequest(namespace=client.namespace)
    # Asked first in any case: to a namespace that does not exist, every run is not found.
    namespace = await service.describe_namespace(request, retry=True, timeout=RPC_TIMEOUT)
    try:
        cluster = (await service.get_cluster_info(GetClusterInfoRequest(), retry=True, timeout=RPC_TIMEOUT)).cluster_id
    except RPCError as error:
        if error.status not in (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED):
            raise
        cluster = ""
    # A hosted server may refuse to name its cluster. The id that it drew for the namespace is as unique.
    return f"{cluster or namespace.namespace_info.id}/{client.namespace}"
