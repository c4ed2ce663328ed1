"""TLS: the server's certificate, for HTTP and gRPC alike. The launcher checks it before it downloads."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from phalanx.internal.errors import FatalError
from phalanx_router.options import RouterOptions


@dataclass(frozen=True)
class Tls:
    """The bytes are PEM. Callers need a certificate if there are authorities for them."""

    context: ssl.SSLContext
    key: bytes
    chain: bytes
    client_authorities: bytes | None


def load_tls(options: RouterOptions) -> Tls | None:
    if (directory := options.ssl_dir) is not None:
        if options.tls_cert or options.tls_key or options.tls_client_ca:
            raise FatalError("--ssl-dir does not go with --tls-cert, --tls-key or --tls-client-ca")
        chain = _read(directory / "server.crt") + _read(directory / "server.chain")
        return _checked(_read(directory / "server.key"), chain, chain, f"--ssl-dir {directory}")
    if options.tls_cert is not None and options.tls_key is not None:
        authorities = None if options.tls_client_ca is None else _read(options.tls_client_ca)
        return _checked(_read(options.tls_key), _read(options.tls_cert), authorities, "the --tls flags")
    if options.tls_cert or options.tls_key or options.tls_client_ca:
        raise FatalError("TLS needs both --tls-cert and --tls-key")
    return None


def _read(path: Path) -> bytes:
    try:
        return path.read_text(encoding="utf-8-sig").encode() + b"\n"
    except (OSError, UnicodeError) as error:
        raise FatalError(f"cannot read {path} as a PEM file: {error}") from error


def _checked(key: bytes, chain: bytes, client_authorities: bytes | None, source: str) -> Tls:
    def refuse_password() -> bytes:
        raise FatalError(f"the key from {source} is encrypted; give one that is not")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        with NamedTemporaryFile() as file:  # the ssl module takes these only from a file, which is private
            file.write(key + chain)
            file.flush()
            context.load_cert_chain(file.name, password=refuse_password)
        if client_authorities is not None:
            context.load_verify_locations(cadata=client_authorities.decode("ascii", errors="ignore"))
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise FatalError(f"the files from {source} are not a PEM key with its certificates: {error}") from error
    return Tls(context, key, chain, client_authorities)
