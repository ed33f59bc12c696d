"""Stands in for podman or Docker, by the name that it is called by. It isolates nothing.

It takes only the flags that benchfleet uses, in the forms that podman-run(1) and docker-run(1) allow. Its state lies
beside it, and the registry's one folder up.
"""

import contextlib
import csv
import fcntl
import json
import os
import re
import signal
import sys
import time

HOME, KIND = os.path.split(sys.argv[0])
IS_PODMAN = KIND == "podman"
VALUES = {
    "--name": r"[a-zA-Z0-9][\w.-]+",
    "--pull": "always|missing|never",
    "--network": "host|none|bridge",
    "--shm-size": r"[1-9]\d*[bkmg]?",
    "--pids-limit": r"-1|\d+",
    "--stop-timeout": r"\d+",
    "--security-opt": "label=disable",
    "--user": r"\d+:\d+",
    "--userns": "host",
    "--cap-add": "[A-Z_]+",
    "--group-add": r"\d+|keep-groups" if IS_PODMAN else r"\d+",
    "--ulimit": r"memlock=-?\d+:-?\d+",
    "--device": r"/dev/[\w/]+|nvidia\.com/gpu=[\w:-]+",
    "--mount": ".+",
    "--env": r"\w+=.*",
    "--entrypoint": "/.+",
} | ({} if IS_PODMAN else {"--gpus": r'device=[\w-]+|"device=[\w,-]+"'})
IMAGE_ENV = {"HOME": f"{HOME}/root", "PATH": "/usr/bin:/bin", "FROM_IMAGE": "yes", "CUDA_VISIBLE_DEVICES": "7"}


def fail(podman, docker=None):
    print(f"Error: {podman}" if IS_PODMAN else f"Error response from daemon: {docker or podman}", file=sys.stderr)
    sys.exit(125)


def load(path, default=None):
    try:
        with open(f"{HOME}/{path}") as file:
            return json.load(file)
    except FileNotFoundError:
        return default


def save(path, value, mode="w"):
    with open(f"{HOME}/{path}", mode) as file:
        file.write(json.dumps(value) + "\n")


def parse(words, switches, valued):
    flags = {}
    while words[0].startswith("-"):
        flag = words.pop(0)
        if flag not in (*switches, *valued):
            fail(f"unknown flag: {flag}")
        if flag in valued and not re.fullmatch(VALUES[flag], words[0]):
            fail(f"invalid argument {words[0]!r} for {flag}")
        flags.setdefault(flag, []).append(flag in switches or words.pop(0))
    return flags


def find(name):
    for image_id, image in load("images.json", {}).items():
        if name == image_id or name in image["names"] + image["digests"]:
            return image_id, image
    return fail(f"{name}: image not known", f"No such image: {name}")


def info(*_):
    while load("hang"):
        time.sleep(0.02)
    if load("broken"):
        fail("permission denied while trying to connect to the socket")
    print(json.dumps({"host": {"security": {"rootless": True}}} if IS_PODMAN else load("info.json", {})))


def inspect_image(verb, flag, template, name):
    assert (verb, flag) == ("inspect", "--format")
    image_id, image = find(name)
    digests = image["digests"] if IS_PODMAN else [one.removeprefix("docker.io/library/") for one in image["digests"]]
    answers = {"{{.Id}}": image_id if IS_PODMAN else f"sha256:{image_id}", "{{json .RepoDigests}}": json.dumps(digests)}
    print(answers[template])


def inspect_manifest(_, name):
    if not any(name.endswith(image["index"]) for image in load("../registry.json").values()):
        fail("Treating single images as manifest lists is not implemented")
    print('{"manifests": [{"platform": {"architecture": "amd64"}}]}')


def pull(name):
    if IS_PODMAN and "." not in name.partition("/")[0]:
        fail(f"short-name {name!r} did not resolve to an alias")
    while load("hold"):
        save("holding", os.getpid())
        time.sleep(0.02)
    if outages := load("outages", 0):
        save("outages", outages - 1)
        fail('pinging container registry r: Get "https://r/v2/": dial tcp: lookup r: no such host')
    if (image := load("../registry.json").get(name)) is None:
        fail(f"reading manifest in {name}: manifest unknown", f"manifest for {name} not found: manifest unknown")
    fcntl.flock(os.open(HOME, os.O_RDONLY), fcntl.LOCK_EX)  # Two pulls may run at once.
    repository, images = re.sub(r"@.*|:[\w.]+$", "", name), load("images.json", {})
    for other in images.values():
        other["names"] = [one for one in other["names"] if one != name]
    digests = [image["instance"], image["index"]] if IS_PODMAN else [image["index"]]
    names = [*images.get(image["id"], {}).get("names", []), name]
    save("pulled", images | {image["id"]: {"names": names, "digests": [f"{repository}@{d}" for d in digests]}})
    os.replace(f"{HOME}/pulled", f"{HOME}/images.json")


def start(argv, flags, **environment):
    environment |= IMAGE_ENV | dict(one.split("=", 1) for one in flags.get("--env", []))
    os.chdir("/")
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(argv[0], argv, environment, setsid=True, setsigdef=defaults)


def wait(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return 128 - code if code < 0 else code


def run(*arguments):
    flags = parse(words := list(arguments), ("--rm", "--detach", "--interactive", "--no-healthcheck"), VALUES)
    image_id, _ = find(words[0])
    mounts = [dict(one.partition("=")[::2] for one in row) for row in csv.reader(flags["--mount"])]
    for mount in mounts:
        if not mount.keys() <= {"type", "source", "target", "readonly"} or not os.path.exists(mount["source"]):
            fail(f"invalid mount {mount}")
    if len({mount["target"] for mount in mounts}) < len(mounts):
        fail("duplicate mount destination")
    if problem := load("cannot-run"):
        fail(problem)
    (name,) = flags["--name"]
    save(f"containers/{name}", image_id)
    save("runs", flags | {"--mount": mounts}, "a")
    time.sleep(load("delay", 0))
    pid = start([*flags["--entrypoint"], *words[1:]], flags, CONTAINER=name)
    if "--detach" in flags:
        return
    code = wait(pid)
    remove("--force", "--volumes", name)
    sys.exit(code)


def execute(*arguments):
    flags = parse(words := list(arguments), ("--tty", "--interactive"), ["--env"])
    if (image_id := load(f"containers/{words[0]}")) is None:
        fail(f"no such container {words[0]}")
    time.sleep(load("delay", 0))
    code = wait(start(words[1:], flags, CONTAINER=words[0], IMAGE_ID=image_id))
    time.sleep(load("delay", 0))
    sys.exit(code)


def remove(force, volumes, name):
    assert (force, volumes) == ("--force", "--volumes")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if f"CONTAINER={name}".encode() in file.read().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{HOME}/containers/{name}")


VERBS = {"info": info, "image": inspect_image, "manifest": inspect_manifest, "pull": pull}
VERBS |= {"run": run, "exec": execute, "rm": remove}

if __name__ == "__main__":
    save("calls", sys.argv[1:], "a")
    VERBS[sys.argv[1]](*sys.argv[2:])
