"""`whywait agent` applies start-up CPU boosts on one Nomad client."""

import logging
import os
from contextlib import closing
from pathlib import Path

import click

from dashboard.client import server

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.option(
    "--state-dir", type=FOLDER, help="Where it keeps the values to restore.  [default: agent, in the data folder]"
)
@click.option("--cgroup-root", type=FOLDER, default="/sys/fs/cgroup", show_default=True, help="Where cgroups are.")
def agent(state_dir: Path | None, cgroup_root: Path) -> None:
    """Apply start-up CPU boosts on a Nomad client.

    It runs as root, reaches whywait by WHYWAIT_URL and WHYWAIT_TOKEN (scope: gate), and reads tasks' meta from this
    machine's Nomad agent by NOMAD_ADDR, NOMAD_TOKEN and Nomad's TLS variables.
    """
    # `whywait --help` imports every command, and these would add a sixth to its time.
    import asyncio

    import platformdirs

    from dashboard.client.boosting import docker, loops
    from dashboard.client.boosting.booster import Booster
    from dashboard.client.boosting.cgroups import CgroupTree
    from dashboard.client.boosting.journal import Journal
    from dashboard.client.boosting.nomad import LocalNomad

    if not os.environ.get("WHYWAIT_TOKEN", "").strip():
        raise click.ClickException("Set WHYWAIT_TOKEN. Make one with: whywait token create agents --scope gate")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("dashboard").setLevel(logging.INFO)
    data = Path(os.environ.get("WHYWAIT_DATA_DIR", "").strip() or platformdirs.user_data_dir("whywait"))
    tree, nomad, containers = CgroupTree(cgroup_root), LocalNomad(), docker.client()
    with server.connect(timeout=5) as whywait, closing(Journal(state_dir or data.expanduser() / "agent")) as journal:
        asyncio.run(loops.serve(Booster(tree, journal), nomad, containers, whywait))
