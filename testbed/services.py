"""Throwaway PostgreSQL, RabbitMQ and NATS servers, from Debian's packages."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .processes import Process, free_port


def _program(name, *folders):
    found = [path for folder in folders for path in sorted(Path("/").glob(f"{folder}/{name}"))]
    if not (path := found[-1] if found else shutil.which(name)):
        packages = "postgresql, rabbitmq-server and nats-server"
        raise RuntimeError(f"{name} was not found: install {packages}")
    return path


@contextmanager
def postgres():
    # It refuses to run as root.
    user = {"user": "postgres"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="aiolocks-") as folder:
        if user:
            shutil.chown(folder, **user)
        initdb, server = (_program(n, "usr/lib/postgresql/*/bin") for n in ("initdb", "postgres"))
        create = [initdb, "--auth=trust", "--username=test", "--no-sync", folder]
        subprocess.run(create, check=True, capture_output=True, cwd=folder, **user)
        port = free_port()
        options = ("-D", folder, "-k", folder, "-h", "127.0.0.1", "-p", port, "-F")
        process = Process(server, *options, cwd=folder, env={"LC_ALL": "C"}, **user)
        try:
            process.wait_for("ready to accept connections")
            yield f"postgresql+asyncpg://test@127.0.0.1:{port}/postgres"
        finally:
            process.popen.send_signal(signal.SIGQUIT)  # its backends are in groups of their own
            process.popen.wait(30)
            process.kill()


@contextmanager
def rabbitmq():
    with tempfile.TemporaryDirectory(prefix="aiolocks-") as folder:
        port, epmd_port = free_port(), free_port()
        env = {
            "HOME": folder,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": f"test{port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(port),
            "RABBITMQ_DIST_PORT": str(port + 10_000),
            "RABBITMQ_MNESIA_BASE": folder,
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        # Started by us, or Erlang would leave one running as a daemon.
        epmd = Process(_program("epmd"), "-address", "127.0.0.1", "-port", epmd_port)
        process = Process(_program("rabbitmq-server", "usr/lib/rabbitmq/bin"), env=env, cwd=folder)
        try:
            process.wait_for("Server startup complete", timeout=100)
            yield f"amqp://guest:guest@127.0.0.1:{port}/"
        finally:
            process.kill()
            epmd.kill()


@contextmanager
def nats():
    with tempfile.TemporaryDirectory(prefix="aiolocks-") as folder:
        port = free_port()
        options = ("--jetstream", "--store_dir", folder, "--addr", "127.0.0.1", "--port", port)
        process = Process(_program("nats-server", "usr/sbin"), *options)
        try:
            process.wait_for("Server is ready")
            yield f"nats://127.0.0.1:{port}"
        finally:
            process.kill()
