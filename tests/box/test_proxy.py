"""The stock client's commands that reach a box by its fqdn, through gpu-dev-ssh-proxy."""

from box.node import GPU_TYPE


def test_submit_sends_a_folder_runs_the_job_and_brings_its_results_back(users, tmp_path):
    (tmp_path / "job.sh").write_text('echo "$(cat input) on $GPU_DEV_GPU_TYPE" >result\n')
    (tmp_path / "input").write_text("trained")

    options = ["--gpu-type", GPU_TYPE, "--no-persistent-disk", "--runtime", str(tmp_path)]
    output = users.cli("submit", *options, "--", "bash", "job.sh")

    assert "Job exited with code 0" in output
    assert (tmp_path / "result").read_text() == "trained on t4\n"
    users.wait_until_nothing_is_left()


def test_sdk_runs_commands_and_moves_files(users, tmp_path):
    sent, returned = tmp_path / "sent", tmp_path / "returned"
    sent.write_bytes(bytes(range(256)) * 8192)

    output = users.sdk(f"""
box = client.reserve(gpu_type={GPU_TYPE!r}, gpu_count=1, hours=1)
done = box.exec("id -un; echo oops >&2; exit 3")
box.upload({str(sent)!r}, "/workspace/file")
box.download("/workspace/file", {str(returned)!r})
box.cancel()
print(repr((done.exit_code, done.stdout, done.stderr)))
""")

    assert output.splitlines()[-1] == repr((3, "dev\n", "oops\n"))
    assert returned.read_bytes() == sent.read_bytes()
