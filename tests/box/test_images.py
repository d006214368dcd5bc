"""Users' own images."""

from box import images


def reserve(users, image, *options):
    return users.reserve_box("-h", "2", "--disk", "none", "--dockerimage", image, *options)


def test_image_with_no_sshd_sudo_or_rsync_becomes_a_box(users):
    box = reserve(users, images.ORDINARY)

    assert box.run("test ! -e /usr/sbin/sshd -a ! -e /usr/bin/sudo && id -un") == "dev"
    assert box.run("sudo id -u; sudo -u nobody id -un") == "0\nnobody"
    assert box.run('echo "$FROM_IMAGE"') == 'it\'s "here" $HOME'
    assert ":/opt/app/bin:" in box.run("bash -lc 'echo $PATH'")
    assert box.run("echo mine >>/workspace/app.txt; cat /workspace/*") == "from the image\nmine"
    assert "version 3" in box.run("rsync --version")


def test_preserved_entry_point_is_the_first_process_and_ssh_works_beside_it(users):
    box = reserve(users, images.ORDINARY, "--preserve-entrypoint")

    assert box.run("cat /workspace/entrypoint-pid; id -un") == "1\ndev"


def test_image_with_no_shell_or_c_library_becomes_a_box(users):
    box = reserve(users, images.EMPTY)

    assert (
        box.run("test ! -e /bin/sh && cat /workspace/app.txt && sudo id -u") == "from the image\n0"
    )
