"""The vLLM releases that each backend is tested on."""

from importlib.metadata import version

from . import envs

# Oldest first. "other" is another plugin's platform, where Volley only offers its method.
SUPPORTED = {
    "cpu": ("0.35", "0.36"),
    "cuda": ("0.35", "0.36"),
    "other": ("0.35", "0.36"),
    # Huawei's stack follows vLLM later.
    "ascend": ("0.35",),
    "vllm-ascend": ("0.35",),
}
# The release of vllm-ascend whose names Volley is tested on.
VLLM_ASCEND = "0.35.0rc1"
KNOWN = sorted({release for releases in SUPPORTED.values() for release in releases})


class Untested(RuntimeError):
    """The installed vLLM is not one that the backend is tested on."""


def release_of(full_version: str) -> str:
    return ".".join(full_version.split(".")[:2])


def check(backend: str | None = None) -> None:
    """Without a backend, it passes a release that any of them is tested on."""
    found, tested = version("vllm"), SUPPORTED[backend] if backend else KNOWN
    if release_of(found) not in tested and envs.VOLLEY_ALLOW_UNTESTED_VLLM.read() == "0":
        subject = f"Volley's {backend} backend" if backend else "Volley"
        raise Untested(
            f"{subject} is tested on vLLM {' and '.join(tested)}, but {found} is installed. "
            f"Upgrade vllm-volley, install 'vllm=={tested[-1]}.*', or set "
            f"{envs.VOLLEY_ALLOW_UNTESTED_VLLM.name}=1 to try it anyway."
        )


def misfit(what: str, problem: str) -> RuntimeError:
    """For a start-up check that finds vLLM changed."""
    return RuntimeError(
        f"Volley's {what} does not fit this vLLM: {problem}. Install an unmodified vLLM "
        f"{' or '.join(KNOWN)}, or set VOLLEY_BACKEND=off."
    )
