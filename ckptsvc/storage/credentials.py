"""The credentials that obstore does not find by itself.

Where it finds none, it uses the cloud machine's own identity. So credentials that a user has set up are either passed
to it or refused here.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from ..errors import AccessDenied

Variables = Mapping[str, str]  # of the environment, without the empty ones

_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_AWS_MACHINE = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")
_AWS_KEY_LIFETIME = timedelta(minutes=8)  # botocore renews keys that have under ten minutes left
_AZURE_SECRETS = tuple(
    f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY", "SAS_KEY", "SAS_TOKEN", "TOKEN")
)


@dataclass(frozen=True)
class Access:
    """What to tell obstore, on top of the variables that it reads."""

    config: dict[str, Any] = field(default_factory=dict, repr=False)
    provider: Callable[[], dict[str, Any]] | None = None
    ca_bundle: str | None = None


def access_to(url: str, variables: Variables) -> Access:
    return {"s3": _aws, "gs": _google, "az": _azure}[url[:2]](variables)


def aws_keys(access: Access, variables: Variables) -> Any:
    """The identity that obstore uses, as botocore's credentials, to sign a request that obstore cannot make."""
    import botocore.credentials
    import botocore.session

    if access.provider:
        keys = access.provider()
        return botocore.credentials.Credentials(keys["access_key_id"], keys["secret_access_key"], keys["token"])
    if key := variables.get("AWS_ACCESS_KEY_ID"):
        token = variables.get("AWS_SESSION_TOKEN") or variables.get("AWS_TOKEN")
        return botocore.credentials.Credentials(key, variables["AWS_SECRET_ACCESS_KEY"], token)
    session = botocore.session.Session()
    if endpoint := variables.get("AWS_METADATA_ENDPOINT"):
        session.set_config_variable("ec2_metadata_service_endpoint", endpoint)
    return session.get_credentials()


def is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "on", "yes", "y")


def _aws(variables: Variables) -> Access:
    access = Access(ca_bundle=variables.get("AWS_CA_BUNDLE"))
    if is_true(variables.get("AWS_SKIP_SIGNATURE")):
        return access
    _require_with(variables, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    _require_with(variables, "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID")
    if "AWS_ACCESS_KEY_ID" in variables:
        return access
    _require_with(variables, "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")
    paths = {name: os.path.expanduser(variables.get(name, default)) for name, default in _AWS_FILES.items()}
    for name, path in paths.items():
        if name in variables and not os.path.exists(path):
            raise _refused(f"{name} names {path}, which does not exist. Correct it or unset it.")
    profile = variables.get("AWS_PROFILE") or variables.get("AWS_DEFAULT_PROFILE")
    if profile or any(map(os.path.isfile, paths.values())):
        access = _aws_profile(profile, variables)
    has_identity = access.provider or any(name.startswith(_AWS_MACHINE) for name in variables)
    if not has_identity and is_true(variables.get("AWS_EC2_METADATA_DISABLED")):
        raise _refused(
            "No AWS credentials were found, and AWS_EC2_METADATA_DISABLED rules out the machine's own. Set "
            "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return access


def _aws_profile(name: str | None, variables: Variables) -> Access:
    """Keys, SSO, an assumed role or a credential_process, as the AWS command line reads them."""
    what = f"The AWS profile {name or 'default'!r}"
    try:
        import botocore.exceptions
        import botocore.session
    except ImportError:
        raise _refused(f"{what} needs botocore, of the extra `cloud`. Run `pip install botocore`.") from None

    def provide() -> dict[str, Any]:
        keys = found.get_frozen_credentials()
        expires_at = datetime.now(timezone.utc) + _AWS_KEY_LIFETIME
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expires_at,
        }

    try:
        session = botocore.session.Session(profile=name)
        profile = session.get_scoped_config()
        for machine_identity in ("container-role", "iam-role"):
            session.get_component("credential_provider").remove(machine_identity)
        if found := session.get_credentials():
            provide()  # so that an expired login shows here, with the profile's name
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, OSError, ValueError) as error:
        advice = "Check it with `aws sts get-caller-identity`. For SSO, run `aws sso login`."
        raise _refused(f"{what} cannot be used ({' '.join(str(error).split())}). {advice}") from None
    if name and not found:
        raise _refused(f"{what} has no credentials. Add some, or unset AWS_PROFILE to use the machine's identity.")
    service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    config = {}
    if not any(variable.startswith("AWS_ENDPOINT") for variable in variables):
        config["endpoint"] = service.get("endpoint_url") or profile.get("endpoint_url")
    if not {"AWS_REGION", "AWS_DEFAULT_REGION"} & variables.keys():
        config["region"] = profile.get("region")
    given = {key: value for key, value in config.items() if value}
    return Access(given, provide if found else None, session.get_config_variable("ca_bundle"))


def _google(variables: Variables) -> Access:
    if token := variables.get("GOOGLE_BEARER_TOKEN"):
        return Access(provider=lambda: {"token": token, "expires_at": None})
    has_account = any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in variables)
    if has_account or is_true(variables.get("GOOGLE_SKIP_SIGNATURE")):
        return Access()
    folder = variables.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = variables.get("GOOGLE_APPLICATION_CREDENTIALS")
    path = named or os.path.join(folder, "application_default_credentials.json")
    if not named and not os.path.exists(path):
        return Access()
    what = f"{path} (GOOGLE_APPLICATION_CREDENTIALS)" if named else path
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a JSON file of credentials"
        raise _refused(f"{what} cannot be read: {cause}. Name a service account's key file.") from None
    if kind not in ("service_account", "authorized_user"):
        raise _refused(
            f"{what} holds credentials of the type {kind!r}, which ckptsvc cannot use. Name a service account's key "
            "file, or set GOOGLE_BEARER_TOKEN to an access token."
        )
    return Access({} if named else {"application_credentials": path})


def _azure(variables: Variables) -> Access:
    config = {}
    if "AZURE_STORAGE_ACCOUNT" in variables and "AZURE_STORAGE_ACCOUNT_NAME" not in variables:  # the `az` command's
        config["account_name"] = variables["AZURE_STORAGE_ACCOUNT"]
    if any(name in variables for name in _AZURE_SECRETS) or is_true(variables.get("AZURE_SKIP_SIGNATURE")):
        return Access(config)
    if text := variables.get("AZURE_STORAGE_CONNECTION_STRING"):
        return Access(_connection_string(text))
    if key := variables.get("AZURE_STORAGE_KEY"):
        return Access(config | {"account_key": key})
    _require_with(variables, "AZURE_CLIENT_SECRET", "AZURE_CLIENT_ID", "AZURE_TENANT_ID")
    _require_with(variables, "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_ID", "AZURE_TENANT_ID")
    for name in ("AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_PASSWORD"):
        if name in variables and "AZURE_CLIENT_SECRET" not in variables:
            raise _refused(f"ckptsvc cannot sign in with {name}. Set AZURE_CLIENT_SECRET or AZURE_STORAGE_SAS_KEY.")
    return Access(config)


def _connection_string(text: str) -> dict[str, Any]:
    pairs = (part.partition("=") for part in text.strip().strip("\"'").split(";"))
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if is_true(parts.get("usedevelopmentstorage")):
        return {"use_emulator": True}
    account, endpoint = parts.get("accountname"), parts.get("blobendpoint")
    secret = {"account_key": parts.get("accountkey"), "sas_key": parts.get("sharedaccesssignature")}
    if not (account or endpoint) or not any(secret.values()):
        raise _refused(
            "AZURE_STORAGE_CONNECTION_STRING needs AccountName or BlobEndpoint, and AccountKey or "
            "SharedAccessSignature. Put it in quotes, because a shell ends a command at a semicolon."
        )
    host = f"{account}.blob.{parts.get('endpointsuffix', 'core.windows.net')}"
    endpoint = endpoint or f"{parts.get('defaultendpointsprotocol', 'https')}://{host}"
    config = {"account_name": account or endpoint.partition("://")[2].partition(".")[0], "endpoint": endpoint}
    return config | {name: value for name, value in secret.items() if value}


def _require_with(variables: Variables, given: str, *needed: str) -> None:
    for name in needed:
        if given in variables and not {name, name.replace("AZURE_", "AZURE_STORAGE_")} & variables.keys():
            raise _refused(f"{given} is set, but {name} is not. Set both, or neither.")


def _refused(message: str) -> AccessDenied:
    return AccessDenied(message, "credentials_unusable")
