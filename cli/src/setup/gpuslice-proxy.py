"""Sends gpu-dev-ssh-proxy through the gpuslice gateway, if it is asked for a gpuslice box.

`gpuslice setup` writes this file, and a .pth file that runs it before the stock proxy starts.
Any other host is left to the stock proxy.
"""

import os
import re
import sys

if box := re.fullmatch(r"(gpu-dev-[a-z0-9-]+)(\.[a-z-]+\.invalid)? (\d+)", " ".join(sys.argv[1:])):
    config = os.path.expanduser("~/.ssh/config")
    os.execvp("ssh", ["ssh", "-F", config, "-W", f"{box[1]}:{box[3]}", "gpuslice-gateway"])
