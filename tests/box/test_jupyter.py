"""Jupyter, which is served only through SSH."""

import pytest

NO_DISK = ("-h", "2", "--disk", "none")
STATUS = """
import sys, urllib.error, urllib.request
try:
    with urllib.request.urlopen(sys.argv[1], timeout=60) as answer:
        print(answer.status, answer.url)
except urllib.error.HTTPError as refusal:
    print(refusal.code)
except OSError:
    print("closed")
"""


def status(users, url):
    return users.run("python", "-c", STATUS, url).split()[0]


def test_it_is_switched_on_opened_in_a_browser_and_switched_off(users, tmp_path):
    users.set_up("lee")
    box, neighbour = users.reserve_box(*NO_DISK, user="lee"), users.reserve_box(*NO_DISK)
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" >{opened}\n')
    browser.chmod(0o755)

    assert "--enable-jupyter" in users.attempt("gpuslice", "jupyter", box.id, user="lee").stderr
    box.edit("--enable-jupyter")
    with users.spawn(users.row(box.id)["jupyter_url"], "lee", BROWSER=str(browser)) as command:
        command.expect(r"(http://127.0.0.1:8888)/lab\?token=(\w+)\r")
        address, token = command.match.groups()
        link = users.wait("the browser", lambda: opened.exists() and opened.read_text().strip())

        assert token not in link + str(users.row(box.id))
        assert users.run("python", "-c", STATUS, link) == f"200 {address}/lab?token={token}\n"
        assert status(users, link) == "410"
        queries = ("", "token=guess", f"token={token}")
        statuses = [status(users, f"{address}/api/contents?{query}") for query in queries]
        assert statuses == ["403", "403", "200"]
        knock = f"/opt/gpuslice/bin/nc {box.row['pod_ip']} %s -e /bin/true"
        assert [neighbour.attempt(knock % port).returncode for port in (22, 8888)] == [0, 1]

        box.edit("--disable-jupyter")
        users.wait("Jupyter to stop", lambda: status(users, address) == "closed")
        command.sendintr()
        command.read()
    assert command.exitstatus == 0
    assert users.pod(box.id)["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.usefixtures("host_network")
def test_two_boxes_on_one_nodes_network_each_have_their_own(users):
    users.set_up("lee")
    boxes = [users.reserve_box(*NO_DISK, "--jupyter", user="lee") for _ in range(2)]

    with users.spawn(f"gpuslice jupyter --no-open {boxes[0].id}", "lee") as first:
        first.expect(r"http://\S+(?=\r)")
        with users.spawn(f"gpuslice jupyter --no-open {boxes[1].id}", "lee") as second:
            second.expect(r"http://\S+(?=\r)")

            for command in (first, second):
                assert status(users, command.after.replace("/lab", "/api/contents")) == "200"
