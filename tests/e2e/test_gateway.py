"""What rows say of the gateway, and what it says of boxes. `make test-box` logs in through it."""

import uuid

from e2e.command import gpuslice, gpuslice_json
from sandbox import fleet

ANOTHER_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIJdD7y3aLq454yWBdwLWbieU1ebz9/cu7/QEXn9OIeZJ"


def test_no_box_gets_the_name_of_one_that_has_ended(service):
    service.start(fleet.node("a", "h100"))
    ended = service.reserve()
    service.cancel(ended)
    service.wait_until_nothing_is_left()
    service.settle()

    twin = service.reserve(reservation_id=ended[:8] + str(uuid.uuid4())[8:], until="failed")

    assert "Try again" in service.row(twin)["failure_reason"]
    assert len(service.pods_ever_created()) == 1


def test_a_running_boxs_row_follows_the_gateway_to_a_new_address(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve()
    pod = service.pod(reservation)["metadata"]["uid"]

    service.sandbox.start_functions({"GPUSLICE_GATEWAY": "gpu.example.invalid"}, schedules=False)
    service.sweep()

    command = service.row(reservation)["ssh_command"]
    assert command.endswith(f"-W %h:%p gpu.example.invalid' dev@gpu-dev-{reservation[:8]}")
    assert service.pod(reservation)["metadata"]["uid"] == pod


def test_a_row_says_how_to_open_jupyter_and_that_command_says_what_it_needs(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve(jupyter_enabled=True)

    assert service.row(reservation)["jupyter_url"] == f"gpuslice jupyter {reservation[:8]}"
    assert "run `gpuslice setup`" in gpuslice(service, "jupyter", reservation, code=1).stderr
    assert "not a reservation ID" in gpuslice(service, "jupyter", "a;b", code=1).stderr


def test_doctor_tells_an_operator_of_a_gateway_that_is_down_or_has_another_key(service):
    def finding(code):
        findings = gpuslice_json(service, "doctor", code=code)
        return next(found for found in findings if found["check"] == "gateway")

    service.start(fleet.node("a", "h100"))
    service.refresh()
    assert finding(0)["level"] == "ok"

    service.sandbox.configure({"GPUSLICE_GATEWAY_HOST_KEY": ANOTHER_KEY})
    assert "HOST IDENTIFICATION HAS CHANGED" in finding(1)["detail"]

    service.sandbox.configure({})
    service.sandbox.processes.stop("gateway")
    try:
        assert "Connection refused" in finding(1)["detail"]
    finally:
        service.sandbox.processes.start_again("gateway")
