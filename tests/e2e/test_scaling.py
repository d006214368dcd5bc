"""Groups that opt in grow for waiters and shrink when idle. moto's instances make no Nodes."""

import json

from e2e import messages
from e2e.command import gpuslice
from sandbox import ROOT, fleet

GROUP = f"{fleet.GROUP_PREFIX}-t4"
OPTED_IN = {"gpuslice/scaling": "on-demand"}
FIXED = {"gpuslice/scaling": "fixed"}
NO_IDLE_TIME = {"GPUSLICE_IDLE_NODE_SECONDS": "0"}


def group(service):
    found = service.aws.client("autoscaling").describe_auto_scaling_groups(
        AutoScalingGroupNames=[GROUP]
    )
    return found["AutoScalingGroups"][0]


def instances(service):
    return sorted(instance["InstanceId"] for instance in group(service)["Instances"])


def node_of(instance):
    node = fleet.node(f"node-{instance}", "t4")
    node["spec"]["providerID"] = f"aws:///us-east-2a/{instance}"
    return node


def test_a_waiter_raises_an_empty_group_is_told_so_and_starts_on_the_new_node(service):
    service.aws.create_group(GROUP, "t4", 0, max_size=3, **OPTED_IN)
    service.start()

    waiter = service.reserve("t4", 2, until="queued")

    service.wait_row(waiter, lambda row: "A new node is starting" in row["current_detailed_status"])
    service.sweep()
    assert group(service)["DesiredCapacity"] == 1
    service.sandbox.add([node_of(instances(service)[0])])
    service.wait_status(waiter, "active", sweeping=True)
    assert group(service)["DesiredCapacity"] == 1


def test_demand_stops_at_the_cap(service):
    service.aws.create_group(GROUP, "t4", 0, max_size=2, **OPTED_IN)
    service.start()

    service.deliver(*(messages.reserve("t4", 4) for _ in range(5)))
    service.sweep()

    assert group(service)["DesiredCapacity"] == 2


def test_a_group_that_did_not_opt_in_is_left_alone(service):
    [instance] = service.aws.create_group(GROUP, "t4", 1)
    service.start(node_of(instance), settings=NO_IDLE_TIME)
    service.sweep()
    service.reserve("t4", 4)
    service.reserve("t4", 4, until="queued")

    service.sweep()

    assert (group(service)["DesiredCapacity"], instances(service)) == (1, [instance])


def test_only_the_idle_node_is_terminated(service):
    reserved, foreign, idle = service.aws.create_group(GROUP, "t4", 3, **OPTED_IN)
    training = fleet.pod("training", f"node-{foreign}", {"nvidia.com/gpu": 1})
    service.start(node_of(reserved), settings=NO_IDLE_TIME)
    service.reserve("t4", 1)
    service.sandbox.add([node_of(foreign), node_of(idle), training])

    service.wait("a node to go", lambda: len(instances(service)) < 3, sweeping=True)
    service.sweep()

    assert instances(service) == sorted([reserved, foreign])
    assert group(service)["DesiredCapacity"] == 2
    assert service.kube.get("Node", f"node-{idle}")["spec"]["unschedulable"]


def test_a_large_idle_group_shrinks_over_several_sweeps(service):
    idle = service.aws.create_group(GROUP, "t4", 42, **OPTED_IN)
    service.start(*map(node_of, idle), settings=NO_IDLE_TIME)

    service.sweep()
    assert len(instances(service)) == 2
    service.sweep()
    assert instances(service) == []


def test_a_spot_interruption_reaches_the_user_as_such(service):
    warning = json.loads((ROOT / "events/spot-interruption.json").read_text())
    node = node_of(warning["detail"]["instance-id"])
    service.start(node)
    box = service.reserve("t4", 1)

    service.sandbox.invoke("reservation-expiry", warning)
    service.wait_row(box, lambda row: "Spot interruption" in row.get("warning", ""))
    service.reserve("t4", 1, until="queued")

    service.kube.delete("Node", node["metadata"]["name"])
    assert (
        "spot interruption" in service.wait_status(box, "failed", sweeping=True)["failure_reason"]
    )


def test_an_instance_that_never_joins_is_replaced(service):
    service.aws.create_group(GROUP, "t4", 0, max_size=1, **OPTED_IN)
    service.start(settings={"GPUSLICE_JOIN_SECONDS": "1"})
    service.reserve("t4", 1, until="queued")
    first = service.wait("an instance", lambda: instances(service), sweeping=True)

    service.wait("another", lambda: instances(service) not in ([], first), sweeping=True)

    assert "never joined" in service.log("reservation-expiry")


def test_a_fixed_groups_instance_that_never_joins_is_reported_and_kept(service):
    unjoined = service.aws.create_group(GROUP, "t4", 1, **FIXED)
    service.start(settings={"GPUSLICE_JOIN_SECONDS": "1"})

    service.wait("the report", lambda: service.metric("BrokenNodes"))

    assert instances(service) == unjoined
    assert unjoined[0] in gpuslice(service, "doctor", code=1).stdout


def test_a_lost_node_is_replaced_even_at_its_groups_minimum(service):
    [lost] = service.aws.create_group(GROUP, "t4", 1, **OPTED_IN)
    service.aws.client("autoscaling").update_auto_scaling_group(
        AutoScalingGroupName=GROUP, MinSize=1
    )
    service.start(node_of(lost), settings=NO_IDLE_TIME | {"GPUSLICE_NODE_LOSS_SECONDS": "1"})

    service.steer(f"node-{lost}", "kubelet", "lost")

    service.wait("another", lambda: instances(service) not in ([], [lost]), sweeping=True)


def test_lowering_a_fixed_groups_size_retires_its_idle_nodes_only(service):
    busy, idle = service.aws.create_group(GROUP, "t4", 2, **FIXED)
    service.start(node_of(busy))
    service.reserve("t4", 1)
    service.sandbox.add([node_of(idle)])
    scaling = service.aws.client("autoscaling")
    scaling.set_instance_protection(
        AutoScalingGroupName=GROUP, InstanceIds=[busy, idle], ProtectedFromScaleIn=True
    )
    service.sweep()
    assert len(instances(service)) == 2

    scaling.update_auto_scaling_group(AutoScalingGroupName=GROUP, MaxSize=0, DesiredCapacity=0)

    service.wait("a node to go", lambda: len(instances(service)) < 2, sweeping=True)
    service.sweep()
    assert instances(service) == [busy]
