"""Certificates and a login made for one test run, and the settings that use them."""

import secrets

import trustme
from cryptography.hazmat.primitives import serialization

from freshrank.localkafka.broker import SecureListeners, free_port


def pkcs8(certificate, password=None):
    """The key in the only PEM form that Kafka reads."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    encryption = serialization.NoEncryption()
    if password:
        encryption = serialization.BestAvailableEncryption(password.encode())
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )


class SecureBroker:
    """Use it as `Deployment(secure.address, prefix, folder, security=secure.security())`."""

    def __init__(self, folder):
        self.ca, self.ca_file = trustme.CA(), folder / "ca.pem"
        self.ca.cert_pem.write_to_path(self.ca_file)
        self.username, self.password = "ann", secrets.token_hex()
        server = self.ca.issue_cert("127.0.0.1")
        self.listeners = SecureListeners(
            sasl_port=free_port(),
            mutual_port=free_port(),
            ca_pem=self.ca.cert_pem.bytes(),
            server_pem=pkcs8(server) + server.cert_chain_pems[0].bytes(),
            username=self.username,
            password=self.password,
        )
        self.address = f"127.0.0.1:{self.listeners.sasl_port}"
        self.mutual_address = f"127.0.0.1:{self.listeners.mutual_port}"

    def security(self, mechanism="SCRAM-SHA-512", **changes):
        """A `[security]` section for `address`. The other mechanism on offer is PLAIN."""
        login = {"mechanism": mechanism, "username": self.username, "password": self.password}
        return {"ca_file": str(self.ca_file), **login, **changes}
