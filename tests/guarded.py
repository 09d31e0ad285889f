"""A real broker with its authorizer on, whose logins are OAuth tokens from a local endpoint."""

import base64
import json
import secrets
import ssl
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import trustme
from kafka.admin import (
    ACL,
    ACLFilter,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourcePatternFilter,
    ResourceType,
)

from freshrank.config import Settings
from freshrank.localkafka.broker import Broker, free_port
from freshrank.streams.kafka.admin import admin_client
from tests.secure import pkcs8
from tests.waiting import eventually

SCOPE = "kafka"


def unsigned_token(subject, lifetime_s, scope=SCOPE):
    """What Kafka's built-in validator takes. It checks the expiry and the scope."""
    now = time.time()
    claims = {"sub": subject, "iat": now - 1, "exp": now + lifetime_s, "scope": scope}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


class TokenEndpoint(ThreadingHTTPServer):
    """Gives any client id a token in its own name, for the one `secret`."""

    def __init__(self, ca):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self.server_port}/token"
        self.secret = secrets.token_hex()
        self.lifetime_s = 3600
        self.is_down = False
        self.issued = []


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic "))
        client, secret = login.decode().split(":")
        if server.is_down:
            status, answer = 503, {}
        elif secret != server.secret or form["grant_type"] != ["client_credentials"]:
            status, answer = 401, {"error": "invalid_client"}
        else:
            server.issued.append(unsigned_token(client, server.lifetime_s, form["scope"][0]))
            status, answer = 200, {"access_token": server.issued[-1], "token_type": "Bearer"}
            answer["expires_in"] = server.lifetime_s
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def _pattern(kind, name):
    """A name that ends in `*` is a prefix."""
    how = ACLResourcePatternType["PREFIXED" if name.endswith("*") else "LITERAL"]
    return ResourcePattern(ResourceType[kind], name.removesuffix("*"), how)


class GuardedBroker:
    """`address` needs a token and rights. `open_address` needs neither, to set a test up.

    The broker ends a connection's session when its token expires.
    """

    def __init__(self, folder):
        ca, self.ca_file = trustme.CA(), folder / "ca.pem"
        ca.cert_pem.write_to_path(self.ca_file)
        self.endpoint = TokenEndpoint(ca)
        ports = [free_port() for _ in range(3)]
        self.open_address, self.address, controller = (f"127.0.0.1:{port}" for port in ports)
        server = ca.issue_cert("127.0.0.1")
        (folder / "server.pem").write_bytes(pkcs8(server) + server.cert_chain_pems[0].bytes())
        listeners = f"PLAINTEXT://{self.open_address},SASL_SSL://{self.address}"
        module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
        properties = {
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "controller.quorum.voters": f"1@{controller}",
            "listener.security.protocol.map": (
                "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL"
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "server.pem",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                f'{module} required unsecuredLoginStringClaim_sub="broker" '
                f'unsecuredValidatorRequiredScope="{SCOPE}";'
            ),
            "connections.max.reauth.ms": "3600000",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:root",
            "group.min.session.timeout.ms": "3000",
        }
        self._broker = Broker(folder, int(self.open_address.split(":")[1]), properties=properties)
        self.data = self._broker.data
        self._held = ExitStack()

    def __enter__(self):
        with ExitStack() as held:
            held.enter_context(self.endpoint)
            threading.Thread(target=self.endpoint.serve_forever, daemon=True).start()
            held.callback(self.endpoint.shutdown)
            held.enter_context(self._broker)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def security(self, user, **changes):
        """A `[security]` section for `address`. The user `root` has every right."""
        login = {"username": user, "password": self.endpoint.secret, "scope": SCOPE}
        oauth = {"mechanism": "OAUTHBEARER", "token_url": self.endpoint.url}
        return {"ca_file": str(self.ca_file), **oauth, **login, **changes}

    def allow(self, user, rights):
        """Make these its only rights: (operation, kind of resource, name), as Kafka spells them."""
        principal = f"User:{user}"
        anywhere = ResourcePatternFilter(ResourceType.ANY, None, ACLResourcePatternType.ANY)
        own = ACLFilter(principal, "*", ACLOperation.ANY, ACLPermissionType.ANY, anywhere)
        wanted = {
            ACL(principal, "*", ACLOperation[operation], ACLPermissionType.ALLOW, _pattern(*place))
            for operation, *place in rights
        }
        with admin_client(Settings(kafka=self.open_address)) as admin:
            held = set(admin.describe_acls(own)[0])
            if gone := held - wanted:
                admin.delete_acls(list(gone))
            if new := wanted - held:
                assert not admin.create_acls(list(new))["failed"]
            eventually(lambda: set(admin.describe_acls(own)[0]) == wanted)
