"""A model's folder or hub id, and the class that its files name."""

import dataclasses
import importlib
import json
from pathlib import Path
from typing import Any

from ..._errors import BadFileError, UnknownFileError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")

_DESCRIPTIONS = ("config.json", "model_index.json", "modules.json", "adapter_config.json")

_PEFT_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoPeftModelForFeatureExtraction",
    "QUESTION_ANS": "AutoPeftModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
    "TOKEN_CLS": "AutoPeftModelForTokenClassification",
}


@dataclasses.dataclass
class Location:
    """What a library's `from_pretrained` is given."""

    source: str
    options: dict[str, Any]
    label: str
    """What the user called it."""

    def __post_init__(self) -> None:
        self.is_folder = Path(self.source).is_dir()
        self._has_asked_hub = self._is_offline = False
        if not self.is_folder:
            from huggingface_hub.utils import validate_repo_id

            try:
                validate_repo_id(self.source)
            except ValueError:
                raise UnknownFileError(
                    f"{self.source!r} is neither a folder, a bundle nor a model's id on the hub"
                ) from None

    def fetch(self, name: str) -> Path | None:
        """The path of one of the model's files, which is downloaded if need be."""
        subfolder = self.options.get("subfolder") or ""
        if self.is_folder:
            path = Path(self.source, subfolder, name)
            return path if path.is_file() else None
        import huggingface_hub

        # Once the cache knows the revision's commit, it also knows which files that lacks. For
        # those, a hub that is down would be asked again and again.
        if self._has_asked_hub and self._in_cache(name) is huggingface_hub._CACHED_NO_EXIST:
            return None
        self._has_asked_hub = True
        hub = {key: self.options[key] for key in HUB_OPTIONS if key in self.options}
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.source, name, subfolder=subfolder, **hub)
            )
        except huggingface_hub.errors.EntryNotFoundError as error:
            self._is_offline |= isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            return None

    def _in_cache(self, name: str) -> object:
        """Its path, the cache's note that there is no such file, or None."""
        import huggingface_hub

        path = Path(self.options.get("subfolder") or "", name).as_posix()
        where = {key: self.options.get(key) for key in ("cache_dir", "revision")}
        return huggingface_hub.try_to_load_from_cache(self.source, path, **where)

    def read(self, name: str) -> Any:
        """A JSON file's contents, or None."""
        if (path := self.fetch(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise BadFileError(f"{name} of {self.label!r} is not JSON: {error}") from None

    def named_class(self) -> Any:
        """For timm, its function `create_model`."""
        for name in () if self.is_folder else _DESCRIPTIONS:
            if isinstance(self._in_cache(name), str):  # This one needs no hub, so it goes first.
                self.fetch(name)
                break
        if self.fetch("modules.json"):
            kind = (self.read("config_sentence_transformers.json") or {}).get("model_type")
            return self._find("sentence_transformers", kind or "SentenceTransformer")
        if self.fetch("model_index.json"):
            return self._find("diffusers", "DiffusionPipeline")
        if isinstance(config := self.read("config.json"), dict):
            return self._class_in(config)
        if adapter := self.read("adapter_config.json"):
            return self._find("peft", _PEFT_CLASSES.get(adapter.get("task_type"), "AutoPeftModel"))
        if self._is_offline:
            raise UnknownFileError(
                f"{self.label!r} is not in the Hugging Face cache, the hub is offline or "
                "unreachable, and no bundle has that name"
            )
        raise UnknownFileError(f"{self.label!r} has no config.json that names a class")

    def _class_in(self, config: dict[str, Any]) -> Any:
        if "_class_name" in config:
            return self._find("diffusers", config["_class_name"])
        if "pretrained_cfg" in config and "model_type" not in config:
            return self._find("timm", "create_model")
        name = (config.get("architectures") or ["AutoModel"])[0]
        if self.options.get("trust_remote_code") or not hasattr(
            self._library("transformers"), name
        ):
            for auto, code in (config.get("auto_map") or {}).items():
                if str(code).endswith(f".{name}"):
                    return self._find("transformers", auto)
        return self._find("transformers", name)

    def _find(self, library: str, name: str) -> Any:
        if (found := getattr(self._library(library), name, None)) is None:
            raise BadFileError(
                f"{self.label!r} names the class {name!r}, which {library} lacks; "
                "give from_pretrained the class as its second argument"
            )
        return found

    def _library(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            advice = "install it, or give from_pretrained another class as its second argument"
            raise ModuleNotFoundError(f"{self.label!r} needs {error.name}; {advice}") from error
