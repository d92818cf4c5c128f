"""Both sides' TLS."""

import ssl
from pathlib import Path

import grpc

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text


class Tls:
    """The same certificates for gRPC and for the bulk socket."""

    def __init__(self, settings: Settings, is_server: bool) -> None:
        files = settings.tls_cert_file, settings.tls_key_file, settings.tls_ca_file
        if bool(files[0]) != bool(files[1]):
            raise InvalidArgumentError("tls_cert_file and tls_key_file go together")
        cert, key, ca = (read_text(Path(file), MIB).encode() if file else None for file in files)
        try:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
            if cert:
                self.context.load_cert_chain(files[0], files[1], password="")
            if ca:
                self.context.load_verify_locations(cadata=ca.decode())
                self.context.verify_mode = ssl.CERT_REQUIRED
            elif not is_server:
                self.context.load_default_certs()
        except (ssl.SSLError, TypeError) as error:
            named = ", ".join(filter(None, files))
            raise InvalidArgumentError(
                f"{named}: not PEM files of a certificate and its unencrypted key ({error})"
            ) from error
        if is_server:
            self.credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))
        else:
            self.credentials = grpc.ssl_channel_credentials(ca, key, cert)
