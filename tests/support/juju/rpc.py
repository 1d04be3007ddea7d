"""A bare Juju RPC client that shares no code with cachewatch's, for testing the fake controller."""

import contextlib
import itertools
import json
import ssl

import trio
from websockets.trio.client import connect


class Refused(Exception):
    def __init__(self, reply):
        super().__init__(reply["error"])
        self.code = reply.get("error-code")
        self.info = reply.get("error-info")


class RawClient:
    def __init__(self, socket):
        self.socket = socket
        self.facades = {"Admin": 3}
        self._ids = itertools.count(1)
        self._replies = {}

    async def send(self, call, params=None, **envelope):
        facade, method = call.split(".")
        request_id = next(self._ids)
        request = {"request-id": request_id, "type": facade, "version": self.facades.get(facade, 1), "request": method}
        await self.socket.send(json.dumps(request | {"params": params or {}} | envelope))
        return request_id

    async def reply(self, request_id):
        while request_id not in self._replies:
            reply = json.loads(await self.socket.recv())
            self._replies[reply["request-id"]] = reply
        reply = self._replies.pop(request_id)
        if reply.get("error"):
            raise Refused(reply)
        return reply["response"]

    async def call(self, call, params=None, **envelope):
        return await self.reply(await self.send(call, params, **envelope))

    async def login(self, user, password, version):
        params = {"auth-tag": f"user-{user}", "credentials": password, "client-version": version}
        self.info = await self.call("Admin.Login", params)
        self.facades |= {facade["name"]: max(facade["versions"]) for facade in self.info["facades"]}

    async def watch(self):
        """Start the watcher that fits the URL."""
        on_model = "Client" in self.facades
        started = await self.call("Client.WatchAll" if on_model else "Controller.WatchAllModels")
        self.watcher = "AllWatcher" if on_model else "AllModelWatcher"
        self.watcher_id = started["watcher-id"]

    async def send_next(self):
        return await self.send(f"{self.watcher}.Next", id=self.watcher_id)

    async def next(self):
        return (await self.reply(await self.send_next()))["deltas"]


@contextlib.asynccontextmanager
async def raw_client(fake, model=None, *, user="admin", password=None, login=True, node=0, name="juju-apiserver"):
    path = f"/model/{model.uuid}/api" if model else "/api"
    context = ssl.create_default_context(cadata=fake.ca_cert)
    url = f"wss://{fake.endpoints[node]}{path}"
    options = {"ssl": context, "server_hostname": name, "max_size": None, "proxy": None, "ping_interval": None}
    try:
        async with connect(url, open_timeout=None, **options) as socket:
            client = RawClient(socket)
            try:
                if login:
                    await client.login(user, password or fake.password, fake.version)
                yield client
            finally:
                await trio.aclose_forcefully(socket.stream)
    except BaseExceptionGroup as group:
        while isinstance(group, BaseExceptionGroup):
            group = group.exceptions[0]
        raise group from None
