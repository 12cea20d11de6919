"""A language model's output layer in a merge: its tie to the embedding, or its replacement by a classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...catalog import Parameter, views
from ..base import Config
from ..embeddings import INPUT_EMBEDDING
from ..formulas import WeightedSum, Zeros
from .updates import Settings

TIED = "tie_word_embeddings"
HEAD = "lm_head.weight"
SCORE = "score.weight"
_WITH_LM_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def classifier_config(config: Config | None, settings: Settings, score: Parameter | None) -> Config | None:
    """For a reward model or classifier that was trained from a causal language model, and has only its config."""
    architectures = (config or {}).get("architectures")
    name = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    if not config or score is None or len(score.weight.shape) != 2:
        return None
    if not (settings.config.get("task_type") == "SEQ_CLS" and name.endswith("ForCausalLM")):
        return None
    labels = [f"LABEL_{index}" for index in range(score.weight.shape[0])]
    return {
        **config,
        "architectures": [name.replace("ForCausalLM", "ForSequenceClassification")],
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def with_resized_logits_bias(weights: dict[str, Parameter], outer: str) -> dict[str, Parameter]:
    """BART's bias has an entry for each token, but PEFT does not save it. transformers gives added tokens a zero."""
    bias = weights.get(name := f"{outer}final_logits_bias")
    embedding = weights.get(outer + HEAD) or weights.get(f"{outer}model.shared.weight")
    if bias is None or embedding is None or bias.weight.shape[1:] in ((), embedding.weight.shape[:1]):
        return weights
    size, added = embedding.weight.shape[0], embedding.weight.shape[0] - bias.weight.shape[1]
    if added < 0:
        return weights | {name: replace(bias, weight=views.slice_dim(bias.weight, 1, 0, size))}
    in_fp32 = WeightedSum([bias.weight], [1.0], 1.0).as_tensor()
    return weights | {name: replace(bias, weight=views.concatenate([in_fp32, Zeros((1, added)).as_tensor()], 1))}


class TiedHead:
    """A language model's output layer, where it shares its weight with the input embedding.

    Creating it adds the tie to `weights`, because a saved model has only the config to show it.
    """

    def __init__(
        self, weights: dict[str, Parameter], adapted: set[str], copies: Mapping[str, object], config: Config, outer: str
    ) -> None:
        self.is_untied = False
        self._head = head = outer + HEAD
        embeddings = [name for name, p in weights.items() if INPUT_EMBEDDING.search(name) and len(p.weight.shape) == 2]
        self._embedding = embedding = next(iter(embeddings), "")
        self._was_left_out = head not in weights
        stated = config.get(TIED, (config.get("text_config") or {}).get(TIED))
        has_head = any(ending in str(config.get("architectures")) for ending in _WITH_LM_HEAD)
        if not embedding or stated is False:
            pass
        elif self._was_left_out:
            if has_head or head.removesuffix(".weight") in adapted or head in copies:
                weights[head] = weights[embedding]
        elif (
            stated
            and weights[head].kind != "trainable"
            and weights[head].weight.shape == weights[embedding].weight.shape
        ):
            weights[head] = weights[embedding]
        self._is_tied = bool(embedding) and weights.get(head) is weights[embedding]
        self._stored_name = weights[embedding].name if embedding else None

    def warnings(self, changed: Mapping[str, Parameter]) -> list[str]:
        if not self._is_tied or self._stored_name not in changed:
            return []
        return [
            f"{self._head} is tied to {self._embedding}, so merging the adapter of one changes both, as in PEFT. The "
            "merged model's outputs differ from those of the model with its adapter."
        ]

    def with_copies(
        self, weights: dict[str, Parameter], copies: Mapping[str, Parameter], settings: Settings
    ) -> dict[str, Parameter]:
        """A trained copy takes the place of its module, and so ends a tie, unless PEFT tied the copies too."""
        head, embedding = self._head, self._embedding
        result = weights | {name: replace(p, name=name, states={}, group=None) for name, p in copies.items()}
        if self._is_tied and (head in copies or embedding in copies):
            if settings.config.get("ensure_weight_tying") and embedding in copies:
                result[head] = result[embedding]
            else:
                self.is_untied = True
        heirs: dict[str, Parameter] = {}  # a name that was tied to a replaced tensor keeps the old values
        for name, parameter in result.items():
            if result.get(parameter.name) is not parameter:
                result[name] = heirs.setdefault(parameter.name, replace(parameter, name=name))
        if self._was_left_out and self._is_tied and not self.is_untied:
            del result[head]
        return result
