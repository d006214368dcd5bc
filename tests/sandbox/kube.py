"""A small Kubernetes client: objects are plain dictionaries, found by their kind."""

import builtins
import json
import ssl
from pathlib import Path

import httpx
import yaml

from . import Json, SandboxError

DISCOVERY = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}


def read_manifests(file: Path) -> list[Json]:
    """The objects in a YAML or JSON file, which may hold several documents or a List."""
    try:
        documents = [found for found in yaml.safe_load_all(file.read_bytes()) if found is not None]
    except (OSError, yaml.YAMLError) as error:
        raise SandboxError(f"cannot read {file}: {error}") from error
    objects = [
        item
        for found in documents
        for item in (found.get("items", [found]) if isinstance(found, dict) else [found])
    ]
    for number, item in enumerate(objects, 1):
        if not (isinstance(item, dict) and {"apiVersion", "kind", "metadata"} <= item.keys()):
            raise SandboxError(
                f"{file}: entry {number} is not a Kubernetes object: "
                "it needs apiVersion, kind and metadata"
            )
    return objects


def is_ready(item: Json) -> bool:
    conditions = item.get("status", {}).get("conditions") or []
    return any(c["type"] in ("Ready", "Established") and c["status"] == "True" for c in conditions)


class Kube:
    def __init__(self, kubeconfig: Path) -> None:
        config = yaml.safe_load(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self.http = httpx.Client(
            base_url=cluster["server"],
            verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            timeout=120,
            trust_env=False,
        )
        self._kinds: dict[str, tuple[str, str, bool]] = {}

    def is_serving(self) -> bool:
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def serves(self, kind: str) -> bool:
        if kind not in self._kinds:
            for root in ("/api", "/apis"):
                for group in _answer(self.http.get(root, headers=DISCOVERY))["items"]:
                    for version in group["versions"]:  # the preferred one is first
                        self._learn([root, group["metadata"].get("name")], version)
        return kind in self._kinds

    def _learn(self, group: builtins.list[str | None], version: Json) -> None:
        base = "/".join(filter(None, [*group, version["version"]]))
        for resource in version.get("resources", []):
            found = (base, resource["resource"], resource["scope"] == "Namespaced")
            self._kinds.setdefault(resource["responseKind"]["kind"], found)

    def path(self, kind: str, name: str = "", namespace: str = "") -> str:
        if not self.serves(kind):
            raise SandboxError(f"the cluster has no kind {kind}")
        base, plural, namespaced = self._kinds[kind]
        scope = f"namespaces/{namespace}" if namespaced and namespace else ""
        return "/".join(filter(None, (base, scope, plural, name)))

    def get(self, kind: str, name: str, namespace: str = "") -> Json | None:
        response = self.http.get(self.path(kind, name, namespace))
        return None if response.status_code == 404 else _answer(response)

    def list(self, kind: str, namespace: str = "") -> builtins.list[Json]:
        """Lists one namespace, or all of them."""
        return list(_answer(self.http.get(self.path(kind, namespace=namespace)))["items"])

    def create(self, item: Json) -> Json:
        path = self.path(item["kind"], namespace=item["metadata"].get("namespace", "default"))
        return self._send("POST", path, item, "application/yaml")

    def apply(self, item: Json) -> Json:
        metadata = item["metadata"]
        path = self.path(item["kind"], metadata["name"], metadata.get("namespace", "default"))
        query = "?fieldManager=sandbox&force=true"
        return self._send("PATCH", path + query, item, "application/apply-patch+yaml")

    def patch(
        self, kind: str, name: str, patch: Json, namespace: str = "", *, status: bool = False
    ) -> Json:
        """A JSON merge patch: None removes a key, and a list replaces the whole list."""
        path = self.path(kind, name, namespace) + ("/status" if status else "")
        return self._send("PATCH", path, patch, "application/merge-patch+json")

    def delete(
        self, kind: str, name: str = "", namespace: str = "", *, at_once: bool = False
    ) -> None:
        """Deletes one object or, with no name, all of that kind."""
        query = {"gracePeriodSeconds": 0} if at_once else {}
        response = self.http.delete(self.path(kind, name, namespace), params=query)
        if response.status_code != 404:
            _answer(response)

    def _send(self, method: str, path: str, body: Json, content_type: str) -> Json:
        # YAML timestamps are parsed into datetimes.
        content = json.dumps(body, default=lambda time: time.isoformat())
        headers = {"Content-Type": content_type}
        return _answer(self.http.request(method, path, content=content, headers=headers))


def _answer(response: httpx.Response) -> Json:
    if response.is_error:
        request = response.request
        raise SandboxError(f"{request.method} {request.url.path}: {response.json()['message']}")
    return dict(response.json())
