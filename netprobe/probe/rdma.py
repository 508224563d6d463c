"""Test that each rail carries RDMA traffic, with a program from rdma-core or perftest."""

import asyncio
import re
import time

from netprobe.records.inventory import Node, RdmaPort
from netprobe.records.probes import RDMA_PROGRAMS, RdmaPlan, RdmaTask, RdmaTest
from netprobe.support.waiting import cancel, run_program

TIMEOUT_S = 8.0
_FAIR_CHANCE_S = 3.0
"""The client is not started again with less time left than this, because a timeout would then prove nothing."""
_MESSAGE_BYTES = 16384
"""Large enough to need several packets at the largest path MTU."""
_SERVER_NOT_UP = re.compile(r"Couldn't connect to")
_DEVICE_UNUSABLE = re.compile(
    r"Failed to get IB devices|No IB devices found|IB device \S+ not found|Did not detect devices|"
    r"Couldn't get context|Unable to find the Infiniband"
)
_NO_MEMORY_REGION = re.compile(r"Couldn't (register|allocate) MR|[Ff]ailed to create (mr|MR)")
_NO_QUEUE = re.compile(r"(Couldn't|Unable to|Failed to) create (CQ|QP)")
"""These errors can mean a low memlock limit, as queues are pinned too. They can also have other causes."""


async def run_rdma_tests(node: Node, plan: RdmaPlan) -> list[RdmaTest]:
    """Test all planned rails in parallel. On each, serve the previous node and connect to the next one."""
    program = RDMA_PROGRAMS[plan.program % len(RDMA_PROGRAMS)]
    ports = {port.netdev: port for port in node.rdma if port.addressable and port.state == "ACTIVE"}
    tasks = [task for task in plan.tasks or [] if task.rail in ports]
    return await asyncio.gather(*(_test(node, program, ports[task.rail], task) for task in tasks))


async def _test(node: Node, program: str, port: RdmaPort, task: RdmaTask) -> RdmaTest:
    own_flag, gid_flag = ("-e", "-g") if program == "ibv_rc_pingpong" else ("-F", "-x")  # -e avoids busy polling
    command = [program, "-d", port.device, "-i", str(port.port), own_flag]
    command += [gid_flag, str(port.gid_index)] if port.ethernet else []
    command += ["-m", str(task.path_mtu), "-s", str(_MESSAGE_BYTES), "-n", "8"]
    deadline = time.monotonic() + TIMEOUT_S
    server = asyncio.ensure_future(run_program([*command, "-p", str(task.port)], TIMEOUT_S))
    try:
        call = [*command, "-p", str(task.next_node.ports[0]), task.next_node.address]
        while True:
            code, output = await run_program(call, round(deadline - time.monotonic()))
            not_up = bool(code and _SERVER_NOT_UP.search(output))
            if not not_up or time.monotonic() > deadline - _FAIR_CHANCE_S:
                break
            await asyncio.sleep(0.05)
        _, server_output = await server
    finally:
        await cancel(server)
    for line in f"{output}\n{server_output}".splitlines():
        if _NO_MEMORY_REGION.search(line) or (node.host.memlock_bytes is not None and _NO_QUEUE.search(line)):
            detail = f"{program}: {line.strip()[:200]}"
            return RdmaTest(node.rank, task.next_node.node, task.rail, None, detail, out_of_locked_memory=True)
    last_line = (output.strip().splitlines() or [""])[-1].strip().removeprefix(f"{program} ")[:200]
    passed = None if not_up or _DEVICE_UNUSABLE.search(output) else code == 0
    return RdmaTest(node.rank, task.next_node.node, task.rail, passed, "" if passed else f"{program}: {last_line}")
