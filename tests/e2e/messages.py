"""Queue messages in the shapes that the stock clients send, and SQS events made by hand."""

import hashlib
import json
import time
import uuid
from datetime import UTC, datetime

from sandbox import Json, fleet
from sandbox.instance import USER_ROLE
from sandbox.stock_client import LATEST
from sandbox.triggers import sqs_record


def _client_clock() -> str:
    return datetime.now(UTC).replace(tzinfo=None).isoformat()


def reserve(
    gpu_type: str = "h100", count: int = 1, hours: float = 2, user: str = "alice", **fields: object
) -> Json:
    """Asks for no disk, unless `no_persistent_disk=False` is among the fields."""
    return {
        "reservation_id": str(uuid.uuid4()),
        "user_id": user,
        "gpu_count": count,
        "gpu_type": gpu_type,
        "duration_hours": hours,
        "name": None,
        "created_at": _client_clock(),
        "status": "pending",
        "jupyter_enabled": False,
        "recreate_env": False,
        "no_persistent_disk": True,
        "version": LATEST,
        "github_user": user,
        "preserve_entrypoint": False,
        "source_command": "reserve",
        **fields,
    }


def multinode(
    nodes: int, gpu_type: str = "h100", hours: float = 2, user: str = "alice"
) -> list[Json]:
    per_node, group = fleet.SKUS[gpu_type]["gpus_per_node"], str(uuid.uuid4())
    return [
        reserve(
            gpu_type,
            per_node,
            hours,
            user,
            name=f"{nodes * per_node}x {gpu_type.upper()} multinode - Node {index + 1}/{nodes}",
            is_multinode=True,
            master_reservation_id=group,
            node_index=index,
            total_nodes=nodes,
            total_gpu_count=nodes * per_node,
        )
        for index in range(nodes)
    ]


def operation(reservation_id: str, user: str = "alice", **fields: object) -> Json:
    return {"reservation_id": reservation_id, "user_id": user, "version": LATEST, **fields}


def cancel(reservation_id: str, user: str = "alice") -> Json:
    return operation(reservation_id, user, type="cancellation", requested_at=_client_clock())


def extend(reservation_id: str, hours: float, user: str = "alice") -> Json:
    return operation(reservation_id, user, action="extend_reservation", extension_hours=hours)


def sent_by(user: str) -> str:
    """The SenderId of a user who holds the sandbox's users' role."""
    return f"{USER_ROLE}:{user}"


def sqs_event(*bodies: Json | str, sender: str | None = None) -> Json:
    """A batch from the request queue. By default each message is sent by the user that it names."""

    def record(body: Json | str) -> Json:
        text, user = (
            (body, "") if isinstance(body, str) else (json.dumps(body), body.get("user_id"))
        )
        now = str(int(time.time() * 1000))
        message = {
            "MessageId": str(uuid.uuid4()),
            "ReceiptHandle": "made-by-hand",
            "Body": text,
            "MD5OfBody": hashlib.md5(text.encode()).hexdigest(),
            "Attributes": {
                "SenderId": sender or sent_by(user or "alice"),
                "SentTimestamp": now,
                "ApproximateFirstReceiveTimestamp": now,
                "ApproximateReceiveCount": "1",
            },
        }
        return sqs_record("reservation-queue", message)

    return {"Records": [record(body) for body in bodies]}
