"""Builds a tree of bin, lib and share that runs from any folder and needs only glibc.

The compilers and libraries come from conda-forge, so the machine that builds needs none.
"""

import asyncio
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import rattler

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/portable"
TOOLCHAIN = WORK / "toolchain"

GLIBC = "2.28"

# These must match the loader of the machine that runs the program.
GLIBC_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util)\.so|ld-linux")


def install_toolchain() -> None:
    target = rattler.Platform.current()
    packages = [
        f"sysroot_{target}={GLIBC}",
        # CUDA 12 runs on drivers from 525, and CUDA 13 only from 580. It takes GCC up to 14.
        *("cuda-nvcc-impl=12", "cuda-cudart-static", f"gxx_{target}=14"),
        *("meson", "ninja", "patchelf", "pkg-config"),
        *("cli11", "fmt", "libcurl", "libhwy", "openssl", "pcre2", "simdjson", "spdlog>=1.14"),
        "xxhash",
        "zlib",
    ]
    oldest = rattler.VirtualPackage.detect(
        rattler.VirtualPackageOverrides(libc=rattler.Override.string(GLIBC))
    )

    async def install() -> None:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=oldest)
        await rattler.install(records, TOOLCHAIN, show_progress=False)

    asyncio.run(install())


def run(*command: object) -> None:
    """Flags meant for the machine's own compiler would tie the program to that machine."""
    foreign = ("CPPFLAGS", "CXXFLAGS", "CXX_LD", "PKG_CONFIG_PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if name not in foreign}
    compiler = str(TOOLCHAIN / f"bin/{platform.machine()}-conda-linux-gnu-g++")
    libraries = TOOLCHAIN / "lib"
    env |= {
        "PATH": f"{TOOLCHAIN / 'bin'}:{env['PATH']}",
        "CXX": compiler,
        "NVCC_CCBIN": compiler,
        "AR": compiler.removesuffix("g++") + "ar",
        "LDFLAGS": f"-s -Wl,-rpath-link,{libraries}",
        "LD_RUN_PATH": str(libraries),
        "PKG_CONFIG_LIBDIR": f"{libraries}/pkgconfig:{TOOLCHAIN}/share/pkgconfig",
    }
    subprocess.run([str(word) for word in command], env=env, check=True)


def needed_libraries(program: Path) -> list[Path]:
    env = os.environ | {"LD_LIBRARY_PATH": str(TOOLCHAIN / "lib")}
    listing = subprocess.check_output(["ldd", program], env=env, text=True)
    names = re.findall(r"(\S+) => ", listing)
    return [TOOLCHAIN / "lib" / name for name in names if not GLIBC_LIBRARIES.search(name)]


def bundle(programs: list[Path], libraries: list[Path], folder: Path) -> None:
    """Python may have loaded other builds of these libraries, so ours get names of their own.

    The unwinder keeps its name, since a process must have only one.
    """
    names = {each.name: each.name.replace(".so", "-unquant.so", 1) for each in libraries}
    names["libgcc_s.so.1"] = "libgcc_s.so.1"
    copies = [folder / names[library.name] for library in libraries]
    for library, copy in zip(libraries, copies, strict=True):
        run(f"{platform.machine()}-conda-linux-gnu-strip", "-o", copy, library)
        run("patchelf", "--set-soname", copy.name, copy)
    renaming = [word for pair in names.items() for word in ("--replace-needed", *pair)]
    for file in programs + copies:
        run("patchelf", *renaming, file)
        # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
        place = f"$ORIGIN/{os.path.relpath(folder, file.parent)}"
        run("patchelf", "--force-rpath", "--set-rpath", place, file)


def copy_licences(shipped: list[Path], folder: Path) -> None:
    files = {str(path.relative_to(TOOLCHAIN)) for path in shipped}
    for path in (TOOLCHAIN / "conda-meta").glob("*.json"):
        package = json.loads(path.read_text(encoding="utf-8"))
        if files.isdisjoint(package["files"]):
            continue
        notices = folder / package["name"]
        notices.mkdir(parents=True)
        (notices / "package").write_text(
            f"{package['name']} {package['version']} from conda-forge: {package['license']}\n"
        )
        if (texts := Path(package["extracted_package_dir"], "info/licenses")).is_dir():
            shutil.copytree(texts, notices, dirs_exist_ok=True)
        for file in package["files"]:
            if file.startswith("share/licenses/"):
                shutil.copy(TOOLCHAIN / file, notices)


def build_portable() -> Path:
    if sys.platform != "linux":
        sys.exit("unquant runs only on Linux")
    build, tree = WORK / "build", WORK / "tree"
    if not (build / "build.ninja").exists():
        install_toolchain()
        options = ("-Dcuda=enabled", "-Dtests=disabled", "-Dportable=true")
        run("meson", "setup", "--prefix=/", *options, build, ROOT)
    shutil.rmtree(tree, ignore_errors=True)
    run("meson", "install", "-C", build, "--destdir", tree)

    program, docs = tree / "bin/unquant", tree / "share/doc/unquant"
    libraries = needed_libraries(program)
    bundle([program, tree / "lib/unquant/libunquant.so"], libraries, tree / "lib/unquant")
    compiled_in = [TOOLCHAIN / "lib/libcudart_static.a", TOOLCHAIN / "include/CLI/CLI.hpp"]
    copy_licences(libraries + compiled_in, docs / "bundled")
    shutil.copyfile(ROOT / "LICENSE", docs / "copyright")
    return tree
