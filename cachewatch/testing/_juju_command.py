"""A stand-in for `juju models` and `juju status` with `--format=json`.

It runs as a script, reads the client files and asks the controller, as the real command does.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import ssl
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

Json = dict[str, Any]
Call = Callable[[str, str, Json], Json]


class CommandError(Exception):
    def __init__(self, message: str, reply: Json | None = None) -> None:
        super().__init__(message)
        self.reply = reply or {}


class Controller:
    def __init__(self, name: str) -> None:
        self.directory = Path(os.environ["JUJU_DATA"])
        known = self.read("controllers.yaml")
        self.name = name or os.environ.get("JUJU_CONTROLLER") or known.get("current-controller", "")
        if self.name not in known["controllers"]:
            raise CommandError(f"controller {self.name} not found")
        self.details = known["controllers"][self.name]
        self.account = self.read("accounts.yaml")["controllers"][self.name]

    def read(self, name: str) -> Any:
        return yaml.safe_load((self.directory / name).read_text())

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Call]:
        context = ssl.create_default_context(cadata=self.details["ca-cert"])
        url = f"wss://{self.details['api-endpoints'][0]}{path}"
        versions, ids = {"Admin": 3}, itertools.count(1)
        with connect(url, ssl=context, server_hostname="juju-apiserver", max_size=None, proxy=None) as socket:

            def call(facade: str, method: str, params: Json) -> Json:
                request = {"request-id": next(ids), "type": facade, "version": versions[facade], "request": method}
                socket.send(json.dumps(request | {"params": params}))
                reply = json.loads(socket.recv())
                if reply.get("error"):
                    code = f" ({reply['error-code']})" if "error-code" in reply else ""
                    raise CommandError(reply["error"] + code, reply)
                return dict(reply["response"])

            login = call("Admin", "Login", self.credentials())
            if "discharge-required" in login:
                self.prompt()
            versions |= {facade["name"]: max(facade["versions"]) for facade in login["facades"]}
            yield call

    def credentials(self) -> Json:
        params = {"auth-tag": f"user-{self.account['user']}", "client-version": self.details["agent-version"]}
        if "password" in self.account:
            return params | {"credentials": self.account["password"]}
        return params | {"macaroons": [[{"identifier": c["Value"]} for c in self.read(f"cookies/{self.name}.json")]]}

    def prompt(self) -> None:
        """Like the real command, wait for a password on standard input, so that a caller that allows it hangs."""
        print(f"please enter password for {self.account['user']} on {self.name}: ", file=sys.stderr, flush=True)
        sys.stdin.readline()
        url = f"https://{self.details['api-endpoints'][0]}/auth"
        raise CommandError(f'cannot get discharge from "{url}": cannot submit form: EOF')

    def models(self) -> list[Json]:
        with self.open("/api") as call:
            listed = call("ModelManager", "ListModels", {"tag": f"user-{self.account['user']}"})["user-models"]
        models = [self.model(entry["model"]) for entry in listed or ()]
        self.remember({model["name"]: {"uuid": model["model-uuid"], "type": model["model-type"]} for model in models})
        return models

    def remember(self, models: Json) -> None:
        """Like the real command, keep the list of models in the client files."""
        known = self.read("models.yaml")
        if known["controllers"][self.name]["models"] != models:
            known["controllers"][self.name]["models"] = models
            draft = self.directory / f"models.yaml.{os.getpid()}"
            draft.touch(0o600)
            draft.write_text(yaml.safe_dump(known))
            draft.replace(self.directory / "models.yaml")

    def remembered(self, name: str) -> str | None:
        for full, model in self.read("models.yaml")["controllers"][self.name]["models"].items():
            if full in (name, f"{self.account['user']}/{name}") or model["uuid"] == name:
                return str(model["uuid"])
        return None

    def model(self, model: Json) -> Json:
        owner = model.get("qualifier") or model["owner-tag"].removeprefix("user-")
        return {
            "name": f"{owner}/{model['name']}",
            "short-name": model["name"],
            "model-uuid": model["uuid"],
            "model-type": model["type"],
            "controller-uuid": self.details["uuid"],
            "controller-name": self.name,
            "is-controller": model["name"] == "controller",
            "qualifier" if "qualifier" in model else "owner": owner,
            "life": "alive",
        }

    def full_status(self, name: str) -> Json:
        name = name or self.read("models.yaml")["controllers"][self.name].get("current-model", "")
        missing = CommandError(f"model {self.name}:{name} not found")
        if not self.remembered(name):
            self.models()
        if not (uuid := self.remembered(name)):
            raise missing
        try:
            with self.open(f"/model/{uuid}/api") as call:
                return call("Client", "FullStatus", {"patterns": []})
        except CommandError as error:
            if error.reply.get("error-code") == "model not found":
                raise missing from None
            if target := error.reply.get("error-info"):
                raise CommandError(migrated(name, target)) from None
            raise


def migrated(name: str, target: Json) -> str:
    alias = target["controller-alias"]
    logins = [f"  'juju login {node['value']}:{node['port']} -c {alias}'" for (node,) in target["servers"]]
    fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(target["ca-cert"])).digest().hex(":").upper()
    opening = f'Model "{name}" has been migrated to another controller.'
    advice = "To access it run one of the following commands"
    aside = "(you can replace the -c argument with your own preferred controller name):"
    return "\n".join([opening, f"{advice} {aside}", *logins, "", f"New controller fingerprint [{fingerprint}]"])


def present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}


class StatusFormatter:
    def __init__(self, full: Json, utc: bool) -> None:
        self.full, self.utc = full, utc
        self.old = full["model"]["version"].startswith("2.")
        self.links = {
            (near["application"], near["name"], far["application"]): relation
            for relation in full["relations"] or ()
            for near, far in zip(relation["endpoints"], reversed(relation["endpoints"]), strict=True)
        }

    def format(self, controller: str) -> Json:
        full, model = self.full, self.full["model"]
        remotes = {
            name: {"url": remote["offer-url"], "application-status": self.status(remote["status"])}
            | present({"life": remote["life"], "relations": remote["relations"]})
            for name, remote in full["remote-applications"].items()
        }
        offers = {
            name: {"application": offer["application-name"], "endpoints": self.endpoints(offer)}
            | present({key: offer[key] for key in ("charm", "total-connected-count", "active-connected-count")})
            for name, offer in full["offers"].items()
        }
        return {
            "model": present({key: model.get(key) for key in ("name", "type", "region", "version", "sla")})
            | {"controller": controller, "cloud": model["cloud-tag"].removeprefix("cloud-")}
            | {"model-status": self.status(model["model-status"])},
            "machines": {name: self.machine(machine) for name, machine in full["machines"].items()},
            "applications": {name: self.application(name, value) for name, value in full["applications"].items()},
            **present({"application-endpoints": remotes, "offers": offers}),
            "storage": {},
            "controller": {"timestamp": self.time(full["controller-timestamp"]).split()[-1]},
        }

    def endpoints(self, offer: Json) -> Json:
        return {name: {"interface": end["interface"], "role": end["role"]} for name, end in offer["endpoints"].items()}

    def time(self, text: str) -> str:
        return datetime.fromisoformat(text).strftime("%Y-%m-%d %H:%M:%SZ" if self.utc else "%d %b %Y %H:%M:%SZ")

    def status(self, status: Json) -> Json:
        since = status["since"] and self.time(status["since"])
        kept = {key: status[key] for key in ("version", "life")}
        return present({"current": status["status"], "message": status["info"], "since": since, **kept})

    def base(self, entity: Json) -> Json:
        if self.old:
            system = entity.get("base", {}).get("name", "ubuntu")
            return {"series": entity["series"], **({"os": system} if "charm" in entity else {})}
        return {"base": entity["base"] | {"channel": entity["base"]["channel"].removesuffix("/stable")}}

    def machine(self, machine: Json) -> Json:
        copied = ("hostname", "dns-name", "ip-addresses", "instance-id", "constraints", "hardware")
        return present(
            {key: machine.get(key) for key in copied}
            | self.base(machine)
            | {
                "juju-status": self.status(machine["agent-status"]),
                "machine-status": self.status(machine["instance-status"]),
                "containers": {name: self.machine(inner) for name, inner in machine["containers"].items()},
            }
        ) | {"modification-status": self.status(machine["modification-status"])}

    def application(self, name: str, application: Json) -> Json:
        schema, _, path = application["charm"].partition(":")
        charm, _, revision = path.rpartition("/")[2].rpartition("-")
        relations = {
            endpoint: others if self.old else [self.related(name, endpoint, other) for other in others]
            for endpoint, others in application["relations"].items()
        }
        optional = {key: application[key] for key in ("charm-channel", "life", "subordinate-to")} | {
            "scale": application.get("int"),
            "relations": relations,
            "units": {key: self.unit(name, unit) for key, unit in (application["units"] or {}).items()},
            "version": application["workload-version"],
        }
        return {
            "charm": charm if schema == "ch" else application["charm"],
            **self.base(application),
            "charm-origin": {"ch": "charmhub", "cs": "charmstore"}.get(schema, schema),
            "charm-name": charm,
            "charm-rev": int(revision) if revision.isdigit() else 0,
            "exposed": application["exposed"],
            "application-status": self.status(application["status"]),
            **present(optional),
        }

    def related(self, application: str, endpoint: str, other: str) -> Json:
        relation = self.links[application, endpoint, other]
        return {"related-application": other, "interface": relation["interface"], "scope": relation["scope"]}

    def workload(self, application: str, status: Json) -> Json:
        """The message of a failed relation hook names the end that is not `application`: for a subordinate, its own."""
        others = [
            f" for {end['application']}:{end['name']}"
            for relation in self.full["relations"] or ()
            if status["status"] == "error" and relation["id"] == (status["data"] or {}).get("relation-id")
            for end in relation["endpoints"]
            if end["application"] != application
        ]
        return self.status(status | {"info": "".join([status["info"], *others])})

    def unit(self, application: str, unit: Json) -> Json:
        return present(
            {key: unit.get(key) for key in ("leader", "machine", "public-address", "address", "provider-id")}
            | {
                "workload-status": self.workload(application, unit["workload-status"]),
                "juju-status": self.status(unit["agent-status"] | {"life": ""}),
                "upgrading-from": unit["charm"],
                "open-ports": unit["opened-ports"],
                "subordinates": {
                    name: self.unit(application, inner) for name, inner in (unit["subordinates"] or {}).items()
                },
            }
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="juju", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    models, status = (commands.add_parser(name, allow_abbrev=False) for name in ("models", "status"))
    models.add_argument("-c", "--controller", default="")
    models.add_argument("--all", action="store_true")
    status.add_argument("-m", "--model", default=os.environ.get("JUJU_MODEL", ""))
    for command in (models, status):
        command.add_argument("--format", choices=["json"], required=True)
        command.add_argument("--utc", action="store_true")
        command.add_argument("-B", "--no-browser-login", action="store_true")
    arguments = parser.parse_args()
    try:
        if arguments.command == "models":
            output: Json = {"models": Controller(arguments.controller).models()}
        else:
            name, _, model = arguments.model.rpartition(":")
            controller = Controller(name)
            output = StatusFormatter(controller.full_status(model), arguments.utc).format(controller.name)
    except CommandError as error:
        print(f"ERROR {error}", file=sys.stderr)
        return 1
    except (OSError, WebSocketException) as error:
        print(f"ERROR cannot connect to API: {error}", file=sys.stderr)
        return 1
    print(json.dumps(output))
    return 0


if __name__ == "__main__":
    sys.exit(main())
