"""A real Jupyter kernel, driven cell by cell."""

import contextlib
import json
import sys
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager


def install_this_python(folder):
    """A kernelspec `python3` under a Jupyter data folder. Another may run another environment."""
    spec = folder / "kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))


@dataclass
class Cell:
    name: str = ""
    text: str = ""
    error: str = ""
    shown: list = field(default_factory=list)


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, may_fail=False, on_display=None):
        cell = Cell()

        def note(message):
            content = message["content"]
            cell.text += content.get("text", "")
            if "execution_count" in content:
                cell.name = f"Cell In[{content['execution_count']}]"
            if "ename" in content:
                cell.error = f"{content['ename']}: {content['evalue']}"
            if "data" in content:
                cell.shown.append(content["data"])
                if message["msg_type"] == "execute_result":
                    cell.text += content["data"]["text/plain"]
                elif on_display:
                    on_display(content["data"])

        self.client.execute_interactive(code, output_hook=note, timeout=600, stop_on_error=False)
        assert may_fail or not cell.error, cell.error
        return cell


@contextlib.contextmanager
def started(folder):
    install_this_python(folder)
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(folder / "kernels")]))
    manager.kernel_name = "python3"
    manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(300)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
