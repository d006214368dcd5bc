"""A box's objects, as the real API server holds them. `make test-box` logs in to real ones."""

from e2e import messages
from e2e.service import pod_name
from sandbox import fleet
from sandbox.instance import NAMESPACE


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_box_is_closed_by_default(service):
    service.start(fleet.node("gpu-1", "h100"))

    pod = service.pod(service.reserve("h100", 8))

    spec = pod["spec"]
    assert not {"hostNetwork", "hostPID", "hostIPC"} & spec.keys()
    assert not [v for v in spec["volumes"] if {"hostPath", "projected"} & v.keys()]
    security = spec["containers"][0]["securityContext"]
    assert "privileged" not in security
    assert "add" not in security["capabilities"]
    assert pod["metadata"]["ownerReferences"], "EKS applies no policy to a pod without an owner"

    [policy] = [found["spec"] for found in service.kube.list("NetworkPolicy", NAMESPACE)]
    assert selects(policy["podSelector"], pod)
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert [port["port"] for rule in policy["ingress"] for port in rule["ports"]] == [22]
    blocks = [to["ipBlock"] for rule in policy["egress"] for to in rule["to"] if "ipBlock" in to]
    # EKS's agent fails to load a policy that has an IPv6 block with an exception.
    assert blocks == [{"cidr": "0.0.0.0/0", "except": ["169.254.169.254/32"]}]


def test_deleting_the_pod_alone_removes_everything(service):
    service.start(fleet.node("gpu-1", "h100"))
    reservation = service.reserve(jupyter_enabled=True)
    assert len(service.box_objects()) == 2
    service.sandbox.stop_functions()

    service.kube.delete("Pod", pod_name(reservation), NAMESPACE)

    service.wait_until_nothing_is_left()


def test_box_is_told_its_end_and_its_collaborators_without_exec(service):
    service.start(fleet.node("gpu-1", "h100"))
    reservation = service.reserve()
    end = service.wait("an end time", lambda: service.box_files(reservation)["expires"].strip())
    own_keys = service.box_files(reservation)["authorized_keys"]

    service.send(
        messages.extend(reservation, 1),
        messages.operation(reservation, action="add_user", github_username="bob"),
    )

    later = f"{int(end) + 3600}\n"
    service.wait("the new end", lambda: service.box_files(reservation)["expires"] == later)
    service.wait_row(reservation, lambda row: row.get("secondary_users") == ["bob"])
    keys = service.box_files(reservation)["authorized_keys"].splitlines()
    assert set(keys) > set(own_keys.splitlines())
    assert not [r for r in service.kubernetes_requests() if "exec" in r["requestURI"]]
