import os
import re
import subprocess
import sys
import zipfile

import pytest


def python(*args, **options):
    return subprocess.run(
        [sys.executable, *args], check=True, capture_output=True, text=True, timeout=600, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "absent"),
    [
        ("torch_impl", ["jax"]),
        ("jax_impl", ["torch"]),
        ("twinspec", ["torch", "jax"]),
    ],
)
def test_importing_one_side_leaves_the_other_framework_out(package, absent):
    script = f"""
import importlib, pkgutil, sys, parity, {package}
for module in pkgutil.walk_packages({package}.__path__, "{package}."):
    importlib.import_module(module.name)
print([name for name in {absent} if name in sys.modules])
"""
    assert python("-c", script).stdout.strip() == "[]"


@pytest.mark.parametrize("package", ["twinspec", "torch_impl", "jax_impl", "parity", "experiments"])
def test_no_shape_is_put_on_numpys_alias(package, pytestconfig):
    """From NumPy 2.5, `Int[NDArray[...], "T"]` raises at import. Python 3.11 cannot install that."""
    sources = list((pytestconfig.rootpath / package).rglob("*.py"))
    shaped = re.compile(r'\[(npt\.)?NDArray\[[^]]*\], "')
    assert sources
    assert not [path for path in sources if shaped.search(path.read_text(encoding="utf-8"))]


@pytest.mark.slow
def test_the_wheel_runs_its_twins_outside_the_checkout(tmp_path, pytestconfig):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, pytestconfig.rootpath)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {
        name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    }
    assert tops == {"twinspec", "torch_impl", "jax_impl", "parity"}

    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import parity; print(parity.__file__)", **outside).stdout
    run = python(site / "bin" / "gradtwin", "run", "distill", "--match", "/kl/K = V", **outside)
    assert "1 of 1 checks agree" in run.stdout
