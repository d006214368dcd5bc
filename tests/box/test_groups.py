"""A multinode group, with one box on each real node."""

import pytest

from box import node


@pytest.fixture
def two_whole_nodes(sandbox):
    node.fit(sandbox, node.SLICED, node.GPU_TYPE)
    yield
    sandbox.fit_nodes()


def test_members_log_in_to_each_other_by_their_dns_names(two_whole_nodes, users):
    users.set_up("max")
    users.sandbox.invoke("availability-updater")

    options = ["-t", node.GPU_TYPE, "-g", "8", "-h", "2", "--distributed", "--disk", "none"]
    said = users.cli("reserve", "--no-interactive", *options, user="max")

    rows = [row for row in users.scan("reservations") if row["user_id"] == "max"]
    assert [row["status"] for row in rows] == ["active"] * 2, said
    boxes = [
        users.box(row["reservation_id"]) for row in sorted(rows, key=lambda r: r["node_index"])
    ]
    assert {box.row["node_name"] for box in boxes} == {machine.name for machine in node.MACHINES}
    addresses = [box.row["pod_ip"] for box in boxes]
    for rank, box in enumerate(boxes):
        each = "for host in ${MULTINODE_HOSTS//,/ }; do ssh $host 'echo $MULTINODE_RANK'; done"
        assert box.run(each) == "0\n1"
        assert box.run("cat ~/hostfile") == "\n".join(f"{ip} slots=4" for ip in addresses)
        variables = "echo $MULTINODE_SIZE $MULTINODE_IPS $MASTER_IP $MASTER_ADDR"
        master = f"{boxes[0].row['pod_name']}-headless.gpu-dev.svc.cluster.local"
        assert box.run(variables) == f"2 {','.join(addresses)} {addresses[0]} {master}"
        # The client prints a member's name without its rank.
        assert users.run("ssh", box.name, "echo $MULTINODE_RANK", user="max") == f"{rank}\n"
    boxes[0].cancel()
    users.wait_until_nothing_is_left()
