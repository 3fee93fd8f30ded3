"""--push_to_hub: upload an export to the Hugging Face Hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..storage.output_folder import OutputFolder
from ..system.errors import UserError, first_line
from .destination import RECORD, is_read_by_engines


def repository_for(flags: Any) -> str | None:
    """Return the repository to push to, if any, having checked all that can be checked without changing it."""
    if not flags.push_to_hub:
        if unused := sorted(flags.given & {"hub_model_id", "hub_private_repo"}):
            raise UserError(f"--{unused[0]} has no effect without --push_to_hub. Add that, or leave it out.")
        return None
    name, api = flags.hub_model_id or Path(flags.output_dir).resolve().name, HfApi()
    with _explaining(name, "Check the name and the network, and run `hf auth login` with a token that may write."):
        validate_repo_id(name)
        user = api.whoami()["name"]
        name = name if "/" in name else f"{user}/{name}"
        try:
            found = api.model_info(name)
        except RepositoryNotFoundError:
            return name
    if flags.hub_private_repo and not found.private:
        fix = "Choose another --hub_model_id, or pass --hub_private_repo false to publish there."
        raise UserError(f"--hub_model_id {name} exists, and is public. {fix}")
    files = {file.rfilename for file in found.siblings or ()}
    if RECORD not in files and files - {".gitattributes"} and not flags.overwrite_output_dir:
        fix = "Choose another --hub_model_id, or pass --overwrite_output_dir to replace its model and its card."
        raise UserError(f"--hub_model_id {name} holds something that is no export of nanoqat's. {fix}")
    return name


def push(flags: Any, repository: str) -> str:
    """Upload the export's own files, and none of the user's that lie beside them. Return the repository's address."""
    folder, api = Path(flags.output_dir), HfApi()
    own = OutputFolder(folder, flags.cache_dir).own(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): path for path in own}
    with _explaining(repository, f"The export in {folder} is whole. Run the command again."):
        address = api.create_repo(repository, private=flags.hub_private_repo, exist_ok=True)
        # An engine would read an earlier model's shards, template or adapter together with this one.
        stale = [name for name in api.list_repo_files(repository) if name not in files and is_read_by_engines(name)]
        operations: list[Any] = [CommitOperationAdd(name, path) for name, path in files.items()]
        operations += map(CommitOperationDelete, stale)
        api.create_commit(repository, operations, commit_message="Upload a nanoqat export")
    return str(address)


@contextmanager
def _explaining(repository: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise UserError(f"--push_to_hub cannot push to {repository}: {first_line(error)} {fix}") from None
