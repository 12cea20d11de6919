"""`hf://NAMESPACE/NAME[@REVISION]`: a model on the Hugging Face Hub, read from huggingface_hub's own cache."""

from __future__ import annotations

import os

from ..errors import AccessDenied, CkptsvcError, NotFound, UsageError

SCHEME = "hf://"
_ASSETS = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.spm", "*.py", "[0-9]*_*/model.safetensors"]
# A repository often has its weights in several formats. Only the first that it has is downloaded.
_WEIGHTS = [
    [f"{stem}{shard}{suffix}" for stem in stems for shard in ("", "-*-of-*")]
    for suffix, stems in (
        (".safetensors", ("model", "model.safetensors", "adapter_model", "diffusion_pytorch_model")),
        (".bin", ("pytorch_model", "adapter_model", "diffusion_pytorch_model")),
    )
]


def download(name: str, with_weights: bool) -> str:
    """Returns the local folder. HF_TOKEN, HF_ENDPOINT, HF_HOME and HF_HUB_OFFLINE apply as they do in transformers."""
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise UsageError(f"Reading {name} needs huggingface_hub. Run: pip install 'ckptsvc[hub]'") from None
    from fnmatch import filter as matching

    repository, _, revision = name.removeprefix(SCHEME).strip("/").partition("@")
    try:
        for weights in _WEIGHTS if with_weights else [[]]:
            folder = snapshot_download(repository, revision=revision or None, allow_patterns=[*_ASSETS, *weights])
            if any(matching(os.listdir(folder), pattern) for pattern in weights):
                break
    except errors.HFValidationError:
        raise UsageError(f"{name} is not a model's name. Write it as {SCHEME}NAMESPACE/NAME[@REVISION].") from None
    except errors.GatedRepoError:
        raise AccessDenied(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        message = f"The Hub has no {name}. Check the name and the revision, or set HF_TOKEN if it is private."
        raise NotFound(message, "checkpoint_not_found") from None
    except Exception as error:  # huggingface_hub passes on the errors of whichever HTTP library it uses
        raise CkptsvcError(f"{name} could not be downloaded: {error}", "connection_failed") from error
    return folder
