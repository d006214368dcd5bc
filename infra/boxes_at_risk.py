"""Finds the boxes that a plan would end, by removing or replacing the group of their node."""

from __future__ import annotations

import json
import subprocess
from typing import Any


def _aws(region: str, *arguments: str) -> Any:
    command = ["aws", *arguments, f"--region={region}", "--output=json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _removed(plan: dict[str, Any], resource_type: str) -> list[str]:
    return [
        resource["change"]["before"]["name"]
        for resource in plan.get("resource_changes", [])
        if resource["type"] == resource_type and "delete" in resource["change"]["actions"]
    ]


def _group_of_each_node(region: str, groups: list[str]) -> dict[str, str]:
    """EKS names a node after its instance's private DNS name, or after its ID."""
    found = {}
    for group in groups:
        name_option = f"--auto-scaling-group-names={group}"
        described = _aws(region, "autoscaling", "describe-auto-scaling-groups", name_option)
        members = [it for each in described["AutoScalingGroups"] for it in each["Instances"]]
        if not members:
            continue
        ids = [member["InstanceId"] for member in members]
        launches = _aws(region, "ec2", "describe-instances", "--instance-ids", *ids)
        for launch in launches["Reservations"]:
            for instance in launch["Instances"]:
                for name in filter(None, [instance["InstanceId"], instance.get("PrivateDnsName")]):
                    found[name.partition(".")[0]] = group
    return found


def _rows(region: str, table: str, status: str) -> list[dict[str, Any]]:
    query = [
        f"--table-name={table}",
        "--index-name=StatusIndex",
        "--key-condition-expression=#status = :status",
        f"--expression-attribute-names={json.dumps({'#status': 'status'})}",
        f"--expression-attribute-values={json.dumps({':status': {'S': status}})}",
    ]
    items = _aws(region, "dynamodb", "query", *query)["Items"]
    return [{name: value.get("S") for name, value in item.items()} for item in items]


def find(plan: dict[str, Any]) -> list[str]:
    """One line for each such box. `plan` is what `tofu show -json` prints."""
    region, prefix = (plan["variables"][name]["value"] for name in ("region", "prefix"))
    group_of = _group_of_each_node(region, _removed(plan, "aws_autoscaling_group"))
    if not group_of:
        return []
    # A new prefix replaces the table too, and then it is the old one that has the rows.
    replaced = [it for it in _removed(plan, "aws_dynamodb_table") if it.endswith("-reservations")]
    table = replaced[0] if replaced else f"{prefix}-reservations"
    return sorted(
        f"{row['reservation_id'][:8]} of {row['user_id']}, in {group}"
        for status in ("preparing", "active")
        for row in _rows(region, table, status)
        if (group := group_of.get((row.get("node_name") or "").partition(".")[0]))
    )
