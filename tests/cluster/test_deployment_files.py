import json
import os
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import jsonschema
import yaml

FOLDER = Path(__file__).parents[2] / "cluster"


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


def test_the_launcher_config_fits_rays_schema():
    config = load("aws.yaml")
    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert config["auth_mode"] == "token"
    assert config["head_node_type"] in config["available_node_types"]


def test_the_kuberay_manifest_agrees_with_its_image():
    spec = load("kuberay.yaml")["spec"]
    dockerfile = (FOLDER / "Dockerfile").read_text()
    assert spec["authOptions"] == {"mode": "token"}
    assert f"FROM rayproject/ray:{spec['rayVersion']}-" in dockerfile
    for group in spec["headGroupSpec"], *spec["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        assert pod["securityContext"]["fsGroup"] == 100
        (container,) = pod["containers"]
        assert f"-t {container['image']} " in dockerfile
        assert [mount["name"] for mount in container["volumeMounts"]] == [v["name"] for v in pod["volumes"]]
    copied = [path for line in dockerfile.splitlines() if line.startswith("COPY") for path in line.split()[2:-1]]
    assert copied and all((FOLDER.parent / path).exists() for path in copied)


def test_the_slurm_script_passes_shellcheck():
    shellcheck = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    checked = subprocess.run([shellcheck, FOLDER / "slurm.sh"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    assert "export RAY_AUTH_TOKEN RAY_AUTH_MODE=token" in (FOLDER / "slurm.sh").read_text()
