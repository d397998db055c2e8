"""From the `--tls` options to an endpoint's. A client always verifies its server."""

import argparse
import contextlib
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from msgxfer.cli.errors import CommandError

_LONGEST_HOST_NAME = 255


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TLS", "Any of these turns TLS on. Files are PEM.").add_argument
    add("--tls", action="store_true", help="for a client that trusts the system's authorities")
    add("--tls-cert", type=Path, metavar="FILE", help="this side's certificate; a server needs one")
    add(
        "--tls-key", type=Path, metavar="FILE", help="its private key, unless that is in --tls-cert"
    )
    add(
        "--tls-ca-file",
        type=Path,
        metavar="FILE",
        help="the authorities to trust; with --listen, clients then need certificates",
    )
    add(
        "--tls-hostname",
        type=_parse_hostname,
        metavar="NAME",
        help="the name in the server's certificate (default: the address's host)",
    )


def _parse_hostname(text: str) -> str:
    with contextlib.suppress(UnicodeError):
        if 0 < len(text.strip().encode("idna")) <= _LONGEST_HOST_NAME:
            return text.strip()
    raise argparse.ArgumentTypeError(f"{text!r} is not a host name")


@dataclass(frozen=True)
class TlsSettings:
    """Unlike an `SSLContext`, these can be handed to another process."""

    is_on: bool
    cert: Path | None = None
    key: Path | None = None
    ca_file: Path | None = None
    hostname: str | None = None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "TlsSettings":
        if args.tls_key and not args.tls_cert:
            raise CommandError("--tls-key needs --tls-cert, the certificate that it belongs to")
        given = args.tls_cert, args.tls_key, args.tls_ca_file, args.tls_hostname
        return cls(args.tls or any(given), *given)

    def for_both_sides(self) -> tuple["TlsSettings", "TlsSettings"]:
        """The server's share and the client's, when one command runs both."""
        return (
            TlsSettings(self.is_on, cert=self.cert, key=self.key),
            TlsSettings(self.is_on, ca_file=self.ca_file, hostname=self.hostname),
        )

    def server_options(self) -> dict[str, Any]:
        if not self.is_on:
            return {}
        if not self.cert:
            raise CommandError("a TLS server needs a certificate: give --tls-cert and --tls-key")
        context = self._context(ssl.Purpose.CLIENT_AUTH)
        if self.ca_file:
            context.verify_mode = ssl.CERT_REQUIRED
        return {"ssl": context}

    def client_options(self) -> dict[str, Any]:
        if not self.is_on:
            return {}
        return {"ssl": self._context(ssl.Purpose.SERVER_AUTH), "server_hostname": self.hostname}

    def _context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        if self.ca_file:
            _require_certificate("--tls-ca-file", self.ca_file)
        context = ssl.create_default_context(purpose, cafile=self.ca_file)
        if self.cert:
            _require_certificate("--tls-cert", self.cert)
            _load_identity(context, self.cert, self.key)
        return context


def _require_certificate(option: str, file: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise CommandError(f"{option} {file} holds no certificate in PEM form") from None
    except OSError as error:
        raise CommandError(f"can't read {option} {file}: {error.strerror}") from None


def _load_identity(context: ssl.SSLContext, cert: Path, key: Path | None) -> None:
    holder = f"--tls-key {key}" if key else f"--tls-cert {cert}"

    def refuse_to_prompt() -> NoReturn:
        raise CommandError(f"the key in {holder} is encrypted; decrypt it with `openssl pkey`")

    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"the key in {holder} doesn't belong to the certificate in {cert}"
        elif error.reason:
            problem = f"can't use --tls-cert {cert}: {error}"
        else:
            advice = "" if key else "; give --tls-key"
            problem = f"{holder} holds no private key in PEM form{advice}"
        raise CommandError(problem) from None
    except OSError as error:
        raise CommandError(f"can't read {holder}: {error.strerror}") from None
