"""A lab's authority, and a certificate for each of its nodes."""

from pathlib import Path

from tillerman_deploy.tls.authority import Authority
from tillerman_lab.model import Lab, both_families


def write(folder: Path, addresses: dict[str, str]) -> None:
    """`ca.pem` with `ca.key`, and NAME.pem with NAME.key for each. Those hold for loopback too."""
    folder.mkdir(exist_ok=True)
    files = (authority := Authority.new()).files()
    for node, address in addresses.items():
        issued = authority.issue([*both_families(address), "127.0.0.1"])
        files |= {f"{node}.pem": issued.certificate, f"{node}.key": issued.key}
    for name, text in files.items():
        (folder / name).write_text(text)


def write_for(lab: Lab) -> None:
    if lab.options.tls:
        write(lab.folder / "tls", {name: node.address for name, node in lab.nodes.items()})


def server_options(lab: Lab, name: str) -> str:
    """An estate of MySQL servers has the certificates that those make for themselves."""
    if not lab.options.tls or (lab.options.unmanaged and lab.options.database == "mysql"):
        return ""
    files = {"ca": "ca.pem", "cert": f"{name}.pem", "key": f"{name}.key"}
    return "".join(f"ssl_{option} = {lab.folder / 'tls' / file}\n" for option, file in files.items())
