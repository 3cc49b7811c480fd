"""Create or update a Hugging Face Space from this checkout. Log in first: `hf auth login`.

A Space rejects a git push that holds a picture or video outside LFS. This commits through the
Hub's API instead, which sends such files to its large-file storage.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceHardware

ROOT = Path(__file__).resolve().parent.parent
FILES = ("README.md", "LICENSE", "app.py", "packages.txt", "requirements.txt")
FOLDERS = ("assets", "docs", "vlm_demo")
# Anyone can read a public Space's variables, so these become secrets.
SECRET = re.compile(r"AUTH|KEY|TOKEN|SECRET|PASSWORD")
LOGIN_IN_ADDRESS = re.compile(r"\s*\S+://\S*@")


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        files = collect([ROOT / name for name in (*FILES, *FOLDERS)] + options.add)
        url = publish(options.space, files, dict(options.set), options.hardware, options.private)
    except Exception as error:  # the Hub's client has no one kind of error
        print(f"{options.space} was not published: {error}", file=sys.stderr)
        return 1
    print(url)
    return 0


def collect(paths: list[Path]) -> dict[str, Path]:
    """Files by their name in the Space, where each path goes to the top. Hidden ones stay here."""
    files: dict[str, Path] = {}
    for path in map(Path.resolve, paths):
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
        if any(name.split("/")[0] == path.name for name in files):
            raise ValueError(f"{path} has the name of something that is already sent.")
        for file in [path] if path.is_file() else sorted(path.rglob("*")):
            name = file.relative_to(path.parent)
            hidden = any(part.startswith((".", "__pycache__")) for part in name.parts[1:])
            if file.is_file() and not hidden:
                files[name.as_posix()] = file
    return files


def publish(
    space: str, files: dict[str, Path], settings: dict[str, str], hardware: str, private: bool
) -> str:
    hub = HfApi()
    url = hub.create_repo(
        space,
        repo_type="space",
        space_sdk="gradio",
        space_hardware=SpaceHardware(hardware),
        private=private,
        exist_ok=True,
    )
    space = url.repo_id
    there = hub.list_repo_files(space, repo_type="space")
    if "app.py" in there and "vlm_demo/__init__.py" not in there:
        raise ValueError("it holds another app; choose a new name.")
    if private and not hub.space_info(space).private:
        raise ValueError("it exists and is public; make it private in its settings first.")
    # Before the code, so that the app never starts without its login.
    for name, value in settings.items():
        is_secret = SECRET.search(name) or LOGIN_IN_ADDRESS.match(value)
        (hub.add_space_secret if is_secret else hub.add_space_variable)(space, name, value)
    title = hub.get_space_variables(space).get("VLM_DEMO_TITLE")
    readme = titled(files["README.md"].read_text("utf-8"), title.value if title else None)
    contents = {**files, "README.md": readme.encode()}
    stale = [name for name in there if name.split("/")[0] in FOLDERS and name not in files]
    hub.create_commit(
        space,
        [
            *(CommitOperationAdd(name, content) for name, content in contents.items()),
            *map(CommitOperationDelete, stale),
        ],
        repo_type="space",
        commit_message="Publish vlm-demo",
    )
    return str(url)


def titled(readme: str, title: str | None) -> str:
    """The Hub lists a Space under the title in its front matter."""
    if not title:
        return readme
    line = f"title: {json.dumps(title, ensure_ascii=False)}"
    return re.sub(r"(?m)^title: .*$", lambda _: line, readme, count=1)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[A-Z][A-Z0-9_]*", name)):
        raise argparse.ArgumentTypeError("write NAME=VALUE, such as VLM_DEMO_TITLE=Receipts")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", metavar="USER/NAME")
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an environment setting; repeat for more",
    )
    parser.add_argument(
        "--add",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder to send too, such as a catalog or your examples",
    )
    parser.add_argument(
        "--hardware", default="zero-a10g", help="of a new Space; the default is ZeroGPU"
    )
    parser.add_argument("--private", action="store_true", help="create it private")
    return parser


if __name__ == "__main__":
    sys.exit(main())
