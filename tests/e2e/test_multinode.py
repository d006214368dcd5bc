"""A group starts, extends and ends as one."""

from e2e import messages
from sandbox import aws, fleet

HERE, THERE = aws.ZONES[:2]


def ids(group):
    return [part["reservation_id"] for part in group]


def start_pair(service, hours=2):
    service.start(fleet.node("a", "h100"), fleet.node("b", "h100"))
    group = messages.multinode(2, hours=hours)
    service.send(*group)
    return ids(group)


def test_a_group_starts_in_one_zone_whatever_the_order_of_its_messages(service):
    zones = {"a": HERE, "b": THERE, "c": THERE, "d": THERE}
    service.start(*(fleet.node(name, "h100", zone=zone) for name, zone in zones.items()))
    group = messages.multinode(3)

    service.deliver(group[2])
    service.deliver(group[0], group[2])
    service.settle()
    assert service.pods_ever_created() == []
    service.deliver(group[1])

    service.wait_statuses(active=3)
    pods = [service.pod(member) for member in ids(group)]
    assert {pod["spec"]["nodeName"] for pod in pods} == {"b", "c", "d"}
    names = [f"gpu-dev-{member[:8]}-headless" for member in ids(group)]
    hosts = [f"{name}.gpu-dev.svc.cluster.local" for name in names]
    for rank, (pod, name) in enumerate(zip(pods, names, strict=True)):
        variables = {v["name"]: v.get("value") for v in pod["spec"]["containers"][0]["env"]}
        assert variables["MULTINODE_RANK"] == str(rank)
        assert variables["MULTINODE_SIZE"] == "3"
        assert variables["MULTINODE_HOSTS"] == ",".join(hosts)
        assert variables["MASTER_ADDR"] == hosts[0]
        headless = service.kube.get("Service", name, "gpu-dev")["spec"]
        assert headless["clusterIP"] == "None"
        assert headless["selector"].items() <= pod["metadata"]["labels"].items()
    [key] = {service.box_files(member)["key"] for member in ids(group)}
    assert "PRIVATE KEY" in key
    assert "PRIVATE KEY" not in str(service.scan("reservations"))


def test_a_group_takes_all_its_nodes_or_none_and_is_not_starved(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "h100"))
    holder = service.reserve("h100", 1, hours=1, user="bob")

    service.send(*messages.multinode(2))
    service.wait_statuses(active=1, queued=2)
    later = service.reserve("h100", 1, hours=4, user="carol", until="queued")
    assert len(service.pods_ever_created()) == 1

    service.cancel(holder)
    service.wait_statuses(cancelled=1, active=2, queued=1)
    assert service.row(later)["status"] == "queued"


def test_extending_or_cancelling_one_node_applies_to_its_group(service):
    members = start_pair(service)
    service.wait_statuses(active=2)

    service.send(messages.extend(members[1], 1))
    rows = [service.wait_row(member, lambda row: row["duration_hours"] == 3) for member in members]
    assert rows[0]["expires_at"] == rows[1]["expires_at"]

    service.cancel(members[1])
    service.wait_statuses(cancelled=2)
    service.wait_until_nothing_is_left()


def test_a_group_expires_together(service):
    start_pair(service, hours=2 / 3600)

    service.wait_statuses(expired=2)
    service.wait_until_nothing_is_left()


def test_a_group_fails_together(service):
    members = start_pair(service)
    service.wait_statuses(active=2)

    service.patch_pod_status(members[1], {"phase": "Failed", "reason": "Evicted"})

    service.wait_statuses(failed=2, sweeping=True)
    service.wait_until_nothing_is_left()


def test_a_group_that_stays_incomplete_fails(service):
    nodes = [fleet.node(name, "h100") for name in "abc"]
    service.start(*nodes, settings={"GPUSLICE_GROUP_SECONDS": "2"})
    group = messages.multinode(3)[:2]

    service.deliver(*group)

    for member in ids(group):
        assert "2 of 3" in service.wait_status(member, "failed")["failure_reason"]
    assert service.pods_ever_created() == []


def test_members_can_have_their_ranks_in_their_names_as_they_do_on_eks(service):
    nodes = fleet.node("a", "h100"), fleet.node("b", "h100")
    service.start(*nodes, settings={"GPUSLICE_RANKED_PODS": "true"})
    service.send(*(group := messages.multinode(2)))

    service.wait_statuses(active=2)
    names = [f"gpu-dev-{member[:8]}-{rank}" for rank, member in enumerate(ids(group))]
    assert [service.row(member)["pod_name"] for member in ids(group)] == names
    assert {pod["metadata"]["name"] for pod in service.pods()} == set(names)

    service.send(messages.cancel(ids(group)[0]))
    service.wait_statuses(cancelled=2)
    service.wait_until_nothing_is_left()


def test_a_refused_part_fails_its_group_at_once_with_the_real_cause(service):
    service.start(settings={"GPUSLICE_GROUP_SECONDS": "3600"})
    zero, one = messages.multinode(2)

    service.deliver(zero | {"no_persistent_disk": False, "disk_name": "no such/disk"}, one)

    own, peers = (service.wait_status(it["reservation_id"], "failed") for it in (zero, one))
    assert own["failure_reason"] in peers["failure_reason"]
