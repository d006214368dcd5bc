"""What the owner of a box, and others, find when they log in."""

import shlex

from box import node

NO_DISK = ("--disk", "none")
HOSTILE = "$(touch /tmp/run) `touch /tmp/run` $(GPU_DEV_USER_ID) $$ '\"; touch /tmp/run #"


def test_owner_works_in_the_box_and_admits_a_collaborator(users):
    box = users.reserve_box("-h", "2", *NO_DISK)

    assert box.run("id -un; id -u; pwd; sudo id -u") == "dev\n1081\n/home/dev\n0"
    box.run("touch ~/a /workspace/a /dev/shm/a && test ! -e /var/run/secrets/kubernetes.io")
    variables = "echo $GPU_DEV_USER_ID $GPU_DEV_RESERVATION_ID $GPU_DEV_GITHUB_USER $FROM_OVERLAY"
    assert box.run(variables) == f"alice {box.id} alice yes"
    assert box.run("bash -lc 'echo $PATH'") == box.run("echo $PATH")
    capabilities = int(box.run("grep CapBnd /proc/self/status").split()[1], 16)
    net_raw, sys_admin = 1 << 13, 1 << 21
    assert capabilities & (net_raw | sys_admin) == 0

    box.wait_until("grep -q . /etc/gpuslice/box/expires")
    with box.log_in() as terminal:
        terminal.expect_exact(f"Reservation {box.id[:8]}, made for 2h: 1 x t4")
        terminal.expect_exact(f"It ends at {box.row['expires_at'][:16].replace('T', ' ')} UTC")

    refused = box.attempt("true", user="bob")
    assert refused.returncode == 255
    assert "Permission denied (publickey)" in refused.stderr

    box.edit("--add-user", "bob")
    box.wait_until("test -e ~/a", user="bob")
    assert box.attempt("true", user="carol").returncode == 255

    # A box that ignored the signal would outlast this wait.
    box.run("nohup sleep 999 >/dev/null 2>&1 &")
    box.cancel()


def test_warning_reaches_files_and_prompt_and_an_extension_takes_it_back(users):
    box = users.reserve_box("-h", "0.24", *NO_DISK, version="0.5.3")
    box.wait_until("grep -q 'within 15 minutes' ~/WARN_EXPIRES_IN_15MIN.txt")

    with box.log_in() as terminal:
        terminal.expect(r"This box ends within 15 minutes.*\$ ")

        box.edit("--extend", "0.2")
        terminal.expect_exact("*** This box ends within 30 minutes")
        assert box.run("ls ~") == "WARN_EXPIRES_IN_30MIN.txt"

        box.edit("--extend", "1")
        terminal.expect_exact("*** Extended: this box now ends at")
        assert box.run("ls ~") == ""
        terminal.sendline("echo $((6 * 7))")
        terminal.expect(r"42(.*)\$ ")
        assert "ends within" not in terminal.match.group(1)


def test_restarted_container_keeps_its_reservation_files_and_host_key(users):
    box = users.reserve_box("-h", "2", *NO_DISK)
    box.run("touch ~/kept /workspace/kept /tmp/lost")

    box.attempt("sudo sh -c 'kill 1'")

    box.wait_until("test -e ~/kept -a -e /workspace/kept -a ! -e /tmp/lost")
    assert users.row(box.id)["status"] == "active"


def test_start_up_script_runs_in_the_next_box_and_shell_syntax_stays_inert(users):
    from_windows = '\ufeff#!/bin/bash\r\nprintf %s "$GPU_DEV_REF" >~/started\r\n'
    first = users.reserve_box("-h", "2", *NO_DISK, user="dora")
    first.run(
        "cd /shared-personal && mkdir -p dora && "
        f"printf %s {shlex.quote(from_windows)} >dora/startup.sh"
    )

    box = users.box(users.reserve(node.GPU_TYPE, user="dora", name=HOSTILE, ref=HOSTILE))

    box.wait_until("test -s ~/started")
    assert box.run("cat ~/started") == HOSTILE
    assert box.run("bash -lc 'echo \"$GPU_DEV_REF\"'; test ! -e /tmp/run") == HOSTILE
