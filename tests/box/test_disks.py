"""Files that outlive a box. The stand-in CSI driver copies real directories."""


def test_file_written_in_one_box_is_read_in_the_next(users):
    first = users.reserve_box("-h", "0.2", user="erin")
    first.wait_until("test -e ~/WARN_EXPIRES_IN_15MIN.txt")
    first.run("echo 'epoch 12' >~/checkpoint; echo '# mine' >~/.bashrc; touch /workspace/scratch")
    first.cancel()

    def is_listed(disk):
        return "latest_snapshot_content_s3" in disk and not disk.get("is_backing_up")

    users.wait(
        "the listing",
        lambda: any(is_listed(disk) for disk in users.scan("disks") if disk["user_id"] == "erin"),
    )
    assert "checkpoint" in users.cli("disk", "list-content", "default", user="erin")

    second = users.reserve_box("-h", "2", user="erin")
    assert second.run("cat ~/checkpoint ~/.bashrc; ls /workspace") == "epoch 12\n# mine"
    second.wait_until("test ! -e ~/WARN_EXPIRES_IN_15MIN.txt")
    second.run("echo 'epoch 13' >>~/checkpoint")
    second.cancel()

    third = users.reserve_box("-h", "2", "--recreate-env", user="erin")
    third.run("cmp ~/.bashrc /etc/skel/.bashrc")
    assert third.run("cat ~/checkpoint ~/.bashrc.before-*") == "epoch 12\nepoch 13\n# mine"
